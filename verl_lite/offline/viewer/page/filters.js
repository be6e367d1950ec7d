// The fields of the Episodes tab. Each stands for one entry of the address.

import { el, field, setChoices } from "./dom.js";
import { followAddress, go, goWhileTyping } from "./state.js";

const BOUNDS = { first_step: "from", last_step: "to", min_reward: "at least", max_reward: "at most" };
export const FILTERS = ["text", ...Object.keys(BOUNDS), "source", "status", "flag", "ending"];
export const SETS = { training: "training", validation: "validation", eval: "evaluations" };
const ORDERS = { latest: "latest first", highest: "highest reward", lowest: "lowest reward", longest: "longest" };
const STATUSES = {
  ok: "ok",
  error: "error",
  timeout: "timeout",
  failed: "failed attempt",
  unscored: "no score",
  truncated: "truncated",
  flagged: "flagged",
  masked: "has a masked turn",
  hack: "hack",
  equal: "equal rewards",
  filtered: "filtered",
  tokens: "has tokens",
};
const AFRESH = { group: null, limit: null };

export function filterBar() {
  const inputs = { text: el("input.wide", { type: "search", placeholder: "prompts, replies and tool results" }) };
  for (const [name, placeholder] of Object.entries(BOUNDS)) {
    inputs[name] = el("input", { type: "number", step: name.endsWith("step") ? 1 : "any", placeholder });
  }
  const typed = Object.keys(inputs);
  for (const name of typed) {
    const input = inputs[name];
    Object.assign(input, { name, oninput: () => goWhileTyping(input, { [name]: input.value, ...AFRESH }) });
  }
  for (const name of ["set", "source", "status", "flag", "ending", "order"]) {
    inputs[name] = el("select", { name, onchange: () => go({ [name]: inputs[name].value, ...AFRESH }) });
  }
  const cleared = Object.fromEntries(FILTERS.map((name) => [name, null]));
  const clear = el("button", { onclick: () => go({ ...cleared, ...AFRESH }) }, "Clear");
  const root = el(
    ".toolbar",
    field("Search", inputs.text),
    field("In", inputs.set),
    field("Step", inputs.first_step, inputs.last_step),
    field("Source", inputs.source),
    field("Status", inputs.status),
    field("Flag", inputs.flag),
    field("Ending", inputs.ending),
    field("Reward", inputs.min_reward, inputs.max_reward),
    field("Order", inputs.order),
    clear,
  );

  /** `words` has the lists of `source`, `flag` and `ending`. */
  function show(state, set, words) {
    typed.forEach((name) => followAddress(inputs[name], name));
    for (const [name, all] of Object.entries(words)) {
      setChoices(inputs[name], [["", "all"], ...all.map((word) => [word, word])], state[name] ?? "");
    }
    setChoices(inputs.set, Object.entries(SETS), set);
    setChoices(inputs.status, [["", "all"], ...Object.entries(STATUSES)], state.status ?? "");
    setChoices(inputs.order, Object.entries(ORDERS), state.order ?? "latest");
    clear.ariaDisabled = String(!FILTERS.some((name) => state[name]));
  }

  return { root, show };
}
