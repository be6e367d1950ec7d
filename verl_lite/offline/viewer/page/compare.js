// The Compare tab: the runs' latest figures, and the settings in which they differ.

import { dot, el, empty, number, patch, table } from "./dom.js";
import { headlinesOf, titleOf } from "./headlines.js";
import { ask, askCurves, go } from "./state.js";

export function compareTab() {
  const root = el(".comparison");

  async function show(runs, state) {
    const names = headlinesOf(runs);
    const [data, settings] = await Promise.all([
      askCurves(runs, names),
      Promise.all(runs.map((run) => ask(`runs/${run.id}/settings`))),
    ]);
    const headings = (first) => [first, ...runs.map((run) => [dot(run.colour), run.name])];
    const figures = names.flatMap((name) =>
      figureRows(
        name,
        data.map((charts) => charts[name]),
      ),
    );
    const known = settings.filter((values) => Object.keys(values).length); // A run that is starting has none yet.
    const showsAll = known.length < 2 || Boolean(state.all_settings);
    const keys = [...new Set(settings.flatMap(Object.keys))];
    const shown = keys.filter((key) => showsAll || new Set(known.map((values) => values[key])).size > 1);
    const rows = shown.map((key) =>
      el(
        "tr",
        el("th.code", key),
        settings.map((values) => (known.includes(values) ? setting(values[key]) : el("td.muted", "not yet known"))),
      ),
    );
    const toggle = el("input", {
      type: "checkbox",
      checked: showsAll,
      onchange: () => go({ all_settings: showsAll ? null : 1 }),
    });
    patch(
      root,
      el(
        "section.card",
        el("h2", "First and latest figures"),
        figures.length ? table(headings("Metric"), figures) : empty("No step has finished yet."),
      ),
      el(
        "section.card",
        el("h2", showsAll ? "Settings" : "Settings that differ", known.length > 1 && el("label", toggle, "show all")),
        rows.length ? table(headings("Key"), rows) : empty("There are none."),
      ),
    );
  }

  return { title: "Compare", root, show };
}

const SHORT_CHARS = 24;
const setting = (text = "–") => el(`td.code.${text.length <= SHORT_CHARS ? "whole" : "long"}`, text);

/** One for the whole run if the metric has that, and else one for each source. */
function figureRows(name, linesOfRuns) {
  const sources = new Set(linesOfRuns.flat().map((line) => line.source));
  return (sources.has(null) ? [null] : [...sources]).map((source) => {
    const cells = linesOfRuns.map((lines) => lines.find((line) => line.source === source)).map(figure);
    return el("tr", el("th", { title: name }, titleOf(name) ?? name, source && el("small", source)), cells);
  });
}

function figure(line) {
  if (!line) return el("td", "–");
  const title = `steps ${line.steps[0]} and ${line.steps.at(-1)}`;
  return el(
    "td.whole",
    { title },
    el("span.muted", `${number(line.values[0])} → `),
    el("b", number(line.values.at(-1))),
  );
}
