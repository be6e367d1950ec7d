// The Time tab: the parts of timing_s/step, summed and for each step.

import { arrange, Chart } from "./chart.js";
import { colourOf, counted, dot, el, empty, fill, number } from "./dom.js";
import { askCurves } from "./state.js";

const STEP = "timing_s/step";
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
// Groups overlap each other and the update, so their times are no part of the sum.
const OTHERS = {
  "perf/throughput": "Tokens a second",
  "perf/mfu/actor": "Model FLOPs utilisation of the update",
  "timing_s/group/rollout": "Seconds of a group's rollout",
  "timing_s/group/grading": "Seconds of a group's grading",
};
const sum = (values) => values.reduce((total, value) => total + value, 0);

export function timeTab() {
  const [stacks, grid, note] = [el(".stacks"), el(".grid"), el("")];
  const [stackCharts, otherCharts] = [new Map(), new Map()];

  async function show(runs) {
    const data = await askCurves(runs, [STEP, ...Object.keys(PARTS), ...Object.keys(OTHERS)]);
    const curves = new Map(runs.map((run, place) => [run.index, { run, ...data[place] }]));
    const timed = [...curves.keys()].filter((index) => curves.get(index)[STEP].length);
    fill(note, !timed.length && empty("No step has finished yet."));
    const make = (index) => new Chart(curves.get(index).run.name, { caption: "seconds of each step", height: 210 });
    for (const [place, chart] of arrange(stacks, stackCharts, timed, make).entries()) {
      const parts = partsOf(curves.get(timed[place]));
      fill(chart.legend, totals(parts));
      await chart.stack(parts);
    }
    const names = Object.keys(OTHERS).filter((name) => data.some((charts) => charts[name][0]?.values.some(Boolean)));
    const others = arrange(grid, otherCharts, names, (name) => new Chart(OTHERS[name], { caption: name }));
    for (const [place, chart] of others.entries()) {
      const linesOf = (run, i) =>
        data[i][names[place]].map((line) => ({ ...line, label: run.name, colour: run.colour }));
      await chart.lines(runs.flatMap(linesOf));
    }
  }

  return { title: "Time", root: el("", stacks, grid, note), show };
}

function partsOf(curves) {
  const [{ steps, values: whole }] = curves[STEP];
  const secondsOf = (name) => {
    const seconds = new Map(curves[name].flatMap((line) => line.steps.map((step, i) => [step, line.values[i]])));
    return steps.map((step) => seconds.get(step) ?? 0);
  };
  // The wait shows only what its own parts leave, which is all of it in a run that has not logged them.
  const divided = Object.keys(PARTS).filter((name) => name.startsWith(`${WAIT}/`)).map(secondsOf);
  const waiting = secondsOf(WAIT).map((seconds, i) => Math.max(0, seconds - sum(divided.map((values) => values[i]))));
  const parts = Object.entries(PARTS)
    .map(([name, label], index) => {
      return { name, label, colour: colourOf(index), steps, values: name === WAIT ? waiting : secondsOf(name) };
    })
    .filter(({ name }) => !name.startsWith(`${WAIT}/`) || curves[name].length);
  const rest = whole.map((seconds, i) => Math.max(0, seconds - sum(parts.map((part) => part.values[i]))));
  return [...parts, { label: "The rest", colour: "var(--faint)", steps, values: rest }];
}

function totals(parts) {
  const [seconds, steps] = [parts.map((part) => sum(part.values)), parts[0].steps.length];
  const whole = sum(seconds);
  const row = ({ label, colour }, i) => {
    const share = `${((100 * seconds[i]) / (whole || 1)).toFixed(1)}%`;
    const bar = el("td.bar", el("i", { style: { width: share, background: colour } }));
    return el("tr", el("th", dot(colour), label), bar, el("td", share), el("td", duration(seconds[i])));
  };
  const pace = `${counted(steps, "step")} of ${duration(whole / steps)}`;
  return el("table.totals", parts.map(row), el("tr", el("th", { colSpan: 3 }, pace), el("td", duration(whole))));
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}
