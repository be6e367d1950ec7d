// The parts of timing_s/step, and the table of their totals.

import { colourOf, counted, dot, durationsUpTo, el, number } from "./dom.js";

export const STEP = "timing_s/step";
const WAIT = "timing_s/gen";
const PARTS = {
  "timing_s/gen/sampling": "Sampling",
  "timing_s/gen/tools": "Tools",
  "timing_s/gen/grading": "Grading",
  [WAIT]: "Waiting for the batch",
  "timing_s/update_actor": "Update",
  "timing_s/update_weights": "Weight transfer",
  "timing_s/testing": "Validation",
  "timing_s/save_checkpoint": "Saving",
};
export const TIME_CHARTS = [STEP, ...Object.keys(PARTS)];
const sum = (values) => values.reduce((total, value) => total + value, 0);

export function partsOf(curves) {
  const [{ steps, values: whole }] = curves[STEP];
  const secondsOf = (name) => {
    const seconds = new Map(curves[name].flatMap((line) => line.steps.map((step, i) => [step, line.values[i]])));
    return steps.map((step) => seconds.get(step) ?? 0);
  };
  // The wait shows only what its own parts leave, which is all of it in a run that has not logged them.
  const divided = Object.keys(PARTS)
    .filter((name) => name.startsWith(`${WAIT}/`))
    .map(secondsOf);
  const waiting = secondsOf(WAIT).map((seconds, i) => Math.max(0, seconds - sum(divided.map((values) => values[i]))));
  const parts = Object.entries(PARTS)
    .map(([name, label], index) => {
      return { name, label, colour: colourOf(index), steps, values: name === WAIT ? waiting : secondsOf(name) };
    })
    .filter(({ name }) => !name.startsWith(`${WAIT}/`) || curves[name].length);
  const rest = whole.map((seconds, i) => Math.max(0, seconds - sum(parts.map((part) => part.values[i]))));
  return [...parts, { label: "The rest", colour: "var(--faint)", steps, values: rest }];
}

/** The last save follows the last step, so it has a row of its own below the steps' sum. */
export function totals(parts, run) {
  const [seconds, steps] = [parts.map((part) => sum(part.values)), parts[0].steps.length];
  const whole = sum(seconds);
  const duration = durationsUpTo(whole);
  const row = ({ label, colour }, i) => {
    const share = `${((100 * seconds[i]) / (whole || 1)).toFixed(1)}%`;
    const bar = el("td.bar", el("i", { style: { width: share, background: colour } }));
    return el("tr", el("th", dot(colour), label), bar, el("td", share), el("td", duration(seconds[i])));
  };
  const footer = (label, value) => el("tr.sum", el("th", { colSpan: 3 }, label), el("td", duration(value)));
  const lastSave = run.status.last_save_s;
  return el(
    "table.totals",
    parts.map(row),
    footer(`${counted(steps, "step")}, at ${number(3600 / (whole / steps))} an hour`, whole),
    lastSave >= 0.001 && footer("The last save, after those", lastSave),
  );
}
