// A grid of charts of metrics. In one run a colour is a source; among several it is a run.

import { arrange, Chart } from "./chart.js";
import { colourOf, el } from "./dom.js";
import { errorsOf, sourcesOf, titleOf, unitOf } from "./headlines.js";
import { askCurves, freshLink } from "./state.js";

const isValidation = (name) => name.startsWith("val-");

export class CurveGrid {
  root = el(".grid");
  #charts = new Map();

  /** `sourcesWanted(name)` may return the only sources whose lines a chart is to have. */
  async show(runs, names, { sourcesWanted = () => null, smoothing = 0 } = {}) {
    const data = await askCurves(runs, [...new Set([...names, ...names.flatMap((name) => errorsOf(name) ?? [])])]);
    const sources = sourcesOf(runs);
    for (const [index, chart] of arrange(this.root, this.#charts, names, chartFor).entries()) {
      const name = names[index];
      const lines = runs.flatMap((run, place) =>
        chosen(data[place][name], sourcesWanted(name), runs.length > 1)
          .map((line) => withErrors(line, data[place][errorsOf(name)]))
          .map((line) => styled({ ...line, run: run.id }, run, runs, sources)),
      );
      await chart.lines(lines, isValidation(name) ? 0 : smoothing); // An average would only make its few points late.
    }
  }
}

function chartFor(name) {
  function openEpisodes({ run, source }, step) {
    const set = isValidation(name) ? "validation" : "training";
    location.assign(freshLink({ tab: "episodes", run, set, source, first_step: step, last_step: step }));
  }
  return new Chart(titleOf(name) ?? name, {
    caption: titleOf(name) && name,
    unit: unitOf(name),
    onPoint: openEpisodes,
  });
}

/** The whole run's line stands in where a metric is not kept by source, and for all of them in a comparison. */
function chosen(lines, sources, isComparison) {
  const whole = lines.filter((line) => line.source === null);
  if (sources) return whole.length === lines.length ? whole : lines.filter((line) => sources.includes(line.source));
  return isComparison && whole.length ? whole : lines;
}

function withErrors(line, linesOfErrors) {
  const found = linesOfErrors?.find(({ source }) => source === line.source);
  if (!found) return line;
  const errorAt = new Map(found.steps.map((step, i) => [step, found.values[i]]));
  return { ...line, errors: line.steps.map((step) => errorAt.get(step)) };
}

function styled(line, run, runs, sources) {
  const place = sources.indexOf(line.source);
  if (runs.length > 1) {
    const label = line.source === null ? run.name : `${run.name} · ${line.source}`;
    return { ...line, label, colour: run.colour, dash: Math.max(place, 0) };
  }
  const whole = sources.length > 1 ? "var(--ink)" : colourOf(0);
  return { ...line, label: line.source ?? "whole run", colour: line.source === null ? whole : colourOf(place) };
}
