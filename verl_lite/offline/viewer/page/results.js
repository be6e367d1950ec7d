// The Results tab: what `eval`, `audit` and `synth` have left in a folder.

import { el, empty, number, patch, table } from "./dom.js";
import { ask, freshLink } from "./state.js";

const SHORT_CHARS = 30;

export function resultsTab() {
  const root = el(".results");

  async function show(runs) {
    const withResults = runs.filter((run) => run.results_stamp);
    const tables = await Promise.all(withResults.map((run) => ask(`runs/${run.id}/results`)));
    const cards = withResults.flatMap((run, place) => tables[place].map((result) => card(run, result)));
    patch(root, cards.length ? cards : empty("There are no results of eval, audit or synth here."));
  }

  return { title: "Results", root, show };
}

function card(run, { title, note, headings, rows, evaluation }) {
  const episodes = { tab: "episodes", run: run.id, set: "eval", first_step: evaluation, last_step: evaluation };
  return el(
    "section.card",
    { key: `${run.id} ${title}` },
    el(
      "h2",
      title,
      el("small", run.name),
      evaluation && el("a.link", { href: freshLink(episodes) }, "See the episodes"),
    ),
    note && el("p.muted", note),
    rows.length > 0 &&
      table(
        headings,
        rows.map((row) => el("tr", row.map(cell))),
      ),
    !rows.length && !note && el("p.muted", "There are none."),
  );
}

function cell(value) {
  if (typeof value !== "string") return el("td.whole", number(value));
  return value.length > SHORT_CHARS ? el("td", el("pre", value)) : el("td.whole", value);
}
