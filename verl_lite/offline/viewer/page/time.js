// The Time tab: the parts of timing_s/step, summed and for each step.

import { arrange, Chart } from "./chart.js";
import { el, empty, patch } from "./dom.js";
import { unitOf } from "./headlines.js";
import { askCurves } from "./state.js";
import { partsOf, STEP, TIME_CHARTS, totals } from "./time_parts.js";

// Groups overlap each other and the update, so their times are no part of the sum.
const OTHERS = {
  "perf/throughput": "Tokens a second",
  "perf/mfu/actor": "Model FLOPs utilisation of the update",
  "timing_s/group/rollout": "Seconds of a group's rollout",
  "timing_s/group/grading": "Seconds of a group's grading",
};

export function timeTab() {
  const [stacks, grid, note] = [el(".stacks"), el(".grid"), el("")];
  const [stackCharts, otherCharts] = [new Map(), new Map()];

  async function show(runs) {
    const data = await askCurves(runs, [...TIME_CHARTS, ...Object.keys(OTHERS)]);
    const curves = new Map(runs.map((run, place) => [run.id, { run, ...data[place] }]));
    const timed = [...curves.keys()].filter((id) => curves.get(id)[STEP].length);
    patch(note, !timed.length && empty("No step has finished yet."));
    const make = (id) => new Chart(curves.get(id).run.name, { caption: "each step", unit: "seconds", height: 220 });
    for (const [place, chart] of arrange(stacks, stackCharts, timed, make).entries()) {
      const parts = partsOf(curves.get(timed[place]));
      patch(chart.legend, totals(parts, curves.get(timed[place]).run));
      await chart.stack(parts);
    }
    const names = Object.keys(OTHERS).filter((name) => data.some((charts) => charts[name][0]?.values.some(Boolean)));
    const others = arrange(
      grid,
      otherCharts,
      names,
      (name) => new Chart(OTHERS[name], { caption: name, unit: unitOf(name) }),
    );
    for (const [place, chart] of others.entries()) {
      const linesOf = (run, i) =>
        data[i][names[place]].map((line) => ({ ...line, label: run.name, colour: run.colour }));
      await chart.lines(runs.flatMap(linesOf));
    }
  }

  return { title: "Time", root: el("", stacks, grid, note), show };
}
