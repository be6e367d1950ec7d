// The buttons that save what the filters find.

import { counted, el, fill } from "./dom.js";
import { request } from "./state.js";

const EXPORTS = {
  sft: {
    label: "Export for SFT",
    file: "episodes.jsonl",
    noun: "conversation",
    use: "verl-lite sft data.train_files=",
  },
  tasks: { label: "Export as a block list", file: "blocked.jsonl", noun: "task", use: "data.blocked=" },
};

/** `selection()` returns the `run` and the `filters` at the time of a click. */
export function exportButtons(selection) {
  const note = el("span.exported", { role: "status" });

  async function save(kind, { file, noun, use }) {
    const { run, filters } = selection();
    fill(note, "Exporting…");
    const response = await request(`runs/${run}/export/${kind}`, filters);
    const { rows = 0, ...leftOut } = JSON.parse(response.headers.get("X-Counts"));
    if (rows) {
      const href = URL.createObjectURL(await response.blob());
      el("a", { href, download: file }).click();
      URL.revokeObjectURL(href);
    }
    fill(
      note,
      rows ? `Saved ${counted(rows, noun)}, for ${use}${file}.` : "There is nothing to save.",
      Object.entries(leftOut).map(([cause, count]) => ` Left out ${counted(count, "episode")}: ${cause}.`),
    );
  }

  const button = ([kind, about]) =>
    el("button", { onclick: () => save(kind, about).catch((error) => fill(note, error.message)) }, about.label);
  const buttons = Object.entries(EXPORTS).map(button);
  const offerFor = (set) => (buttons[1].hidden = set === "validation"); // data.blocked spares validation.
  return { elements: [note, buttons], offerFor, forget: () => fill(note) };
}
