// The Curves tab: any metric, found by a part of its name.

import { CurveGrid } from "./curve_grid.js";
import { el, empty, field, patch, setChoices } from "./dom.js";
import { chartsOf, headlinesOf, metricsOf, sourcesOf, titleOf } from "./headlines.js";
import { followAddress, go, goWhileTyping, linkTo } from "./state.js";

const MAX_CHARTS = 36;

export function curvesTab() {
  const search = el("input.wide", { type: "search", placeholder: "part of a name, such as actor/" });
  const source = el("select", { onchange: () => go({ source: source.value }) });
  const smoothing = el("input", { type: "range", min: 0, max: 0.95, step: 0.05 });
  search.oninput = () => goWhileTyping(search, { metric: search.value });
  smoothing.oninput = () => goWhileTyping(smoothing, { smoothing: smoothing.value });
  const [families, note, grid] = [el(".families"), el(""), new CurveGrid()];
  const toolbar = el(
    ".toolbar",
    field("Metric", search),
    field("Source", source),
    field("Smoothing", smoothing),
    families,
  );

  async function show(runs, state) {
    const [all, wanted] = [chartsOf(runs), state.metric?.trim().toLowerCase()];
    followAddress(search, "metric");
    smoothing.value = state.smoothing ?? 0;
    setChoices(source, [["", "all"], ...sourcesOf(runs).map((name) => [name, name])], state.source ?? "");
    const prefixes = new Set(all.flatMap((chart) => chart.match(/^[^/]+\//) ?? []));
    patch(
      families,
      ["", ...prefixes].map((prefix) => familyLink(prefix, prefix === (wanted ?? ""))),
    );

    const found = wanted ? chartsNamed(runs, wanted) : new Map(headlinesOf(runs).map((chart) => [chart, null]));
    patch(note, noteOf(all.length, found.size));
    await grid.show(runs, [...found.keys()].slice(0, MAX_CHARTS), {
      sourcesWanted: (chart) => found.get(chart) ?? (state.source ? [state.source] : null),
      smoothing: Number(smoothing.value),
    });
  }

  return { title: "Curves", root: el("", toolbar, grid.root, note), show };
}

/** Returns the charts that are found, each with null, or with its sources if only their metrics' names matched. */
function chartsNamed(runs, wanted) {
  const found = new Map();
  for (const { metric, chart, source } of metricsOf(runs)) {
    if (`${chart} ${titleOf(chart) ?? ""}`.toLowerCase().includes(wanted)) found.set(chart, null);
    else if (metric.toLowerCase().includes(wanted)) found.set(chart, [...(found.get(chart) ?? []), source]);
  }
  return new Map([...found.keys()].sort().map((chart) => [chart, found.get(chart)]));
}

function familyLink(prefix, isCurrent) {
  const properties = { key: prefix, href: linkTo({ metric: prefix }), ariaCurrent: isCurrent ? "true" : null };
  return el("a", properties, prefix.slice(0, -1) || "headlines");
}

function noteOf(chartCount, foundCount) {
  if (!chartCount) return empty("No step has finished yet. The curves will appear here.");
  if (!foundCount) return empty("No metric has such a name.");
  return foundCount > MAX_CHARTS && empty(`These are the first ${MAX_CHARTS} of ${foundCount}. Type more of the name.`);
}
