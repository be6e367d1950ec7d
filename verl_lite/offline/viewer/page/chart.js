// A chart in a card. Plotly reads tags in text, so it is given nothing that a run wrote, and the title and the legend are ours.

import { el, number, patch } from "./dom.js";
import { currentState, go } from "./state.js";

const DASHES = [
  ["solid", "solid"],
  ["dash", "dashed"],
  ["dot", "dotted"],
]; // in Plotly's words, and in CSS
const MAX_MARKED = 40;
const MAX_BARS = 200;
const DOUBLE_CLICK_MS = 300;
const NORMAL_95 = 1.96;

// Running the script holds the page up for a second, so that waits until the text around the first chart is painted.
const loadPlotly = () => new Promise((painted) => setTimeout(painted, 20)).then(() => import("./plotly.js"));
let plotlyLoaded = null;

function resolved(colour) {
  return getComputedStyle(document.documentElement).getPropertyValue(colour.slice("var(".length, -1)).trim();
}

export class Chart {
  /** `unit` titles the upright axis. `onPoint(line, step)` is called for a click. */
  constructor(title, { caption, unit, height = 200, onPoint } = {}) {
    this.plot = el(".plot", { style: { height: `${height}px` } });
    this.legend = el(".legend");
    this.root = el(
      "figure.card",
      el("figcaption", el("b", title), caption && el("small", caption)),
      this.plot,
      this.legend,
    );
    this.unit = unit;
    this.onPoint = onPoint;
  }

  /**
   * A line has `label`, `colour`, `steps` and `values`. It may have a `dash`, and standard `errors`, which give it a
   * 95% interval. `smoothing` is from 0 to below 1.
   */
  async lines(lines, smoothing = 0) {
    this.shownLines = lines;
    const traces = lines.map((line, index) => ({
      x: line.steps,
      y: smoothed(line.values, smoothing),
      meta: index,
      mode: line.steps.length > MAX_MARKED ? "lines" : "lines+markers",
      line: { color: resolved(line.colour), width: 1.7, dash: DASHES[(line.dash ?? 0) % 3][0] },
      marker: { size: 4.5 },
    }));
    const raw = (trace, i) => ({ ...trace, y: lines[i].values, mode: "lines", opacity: 0.2, hoverinfo: "skip" });
    patch(this.legend, lines.map(entry));
    const bands = lines.filter((line) => line.errors).map(band);
    await this.#draw([...bands, ...(smoothing ? traces.map(raw) : []), ...traces], { hovermode: "closest" });
  }

  /** The parts have the same steps. */
  async stack(parts) {
    const traces = parts.map(({ steps, values, colour }) => {
      const color = resolved(colour);
      const area = { stackgroup: "parts", mode: "lines", fillcolor: color, line: { color, width: 0 } };
      return { x: steps, y: values, ...(steps.length > MAX_BARS ? area : { type: "bar", marker: { color } }) };
    });
    await this.#draw(traces, { barmode: "stack", bargap: 0.15, hovermode: "x" });
  }

  remove() {
    this.observer?.disconnect();
    window.Plotly?.purge(this.plot);
    this.root.remove();
  }

  async #draw(traces, options) {
    await (plotlyLoaded ??= loadPlotly());
    await new Promise((resolve) => setTimeout(resolve)); // The page can be painted and used between two charts.
    const zoom = currentState().zoom?.split(",").map(Number);
    const range = zoom?.length === 2 && zoom.every(Number.isFinite) ? { range: zoom } : { autorange: true };
    const titled = (text) => ({ title: { text, standoff: 4, font: { size: 11 } } });
    const axis = { gridcolor: resolved("var(--grid)"), zeroline: false, automargin: true, ticklabelstandoff: 3 };
    const span = zoom ? zoom[1] - zoom[0] : Math.max(0, ...traces.map(({ x }) => x.at(-1) - x[0] || 0));
    const layout = {
      margin: { l: 52, r: 8, t: 6, b: 38 },
      font: { family: "system-ui, sans-serif", size: 11, color: resolved("var(--muted)") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      xaxis: { ...axis, ...titled("step"), ...range, showgrid: false, tickformat: "d", ...(span < 8 && { dtick: 1 }) },
      yaxis: {
        ...axis,
        ...titled(this.unit),
        rangemode: this.unit === "share" ? "nonnegative" : "normal",
        fixedrange: true,
        hoverformat: ".4~g",
        exponentformat: "e",
        minexponent: 4,
        nticks: 6,
      },
      hoverdistance: -1,
      showlegend: false,
      ...options,
    };
    const shown = traces.map((trace) => ({ hoverinfo: "x+y", ...trace }));
    await Plotly.react(this.plot, shown, layout, {
      displayModeBar: false,
      showTips: false,
      doubleClick: "autosize",
      doubleClickDelay: DOUBLE_CLICK_MS,
    });
    if (!this.observer) this.#listen();
  }

  #listen() {
    // Plotly's own `responsive` misses a window that changes while another tab is shown.
    let width = this.plot.clientWidth;
    this.observer = new ResizeObserver(() => {
      if (!this.plot.clientWidth || this.plot.clientWidth === width) return;
      width = this.plot.clientWidth;
      Plotly.relayout(this.plot, { autosize: true });
    });
    this.observer.observe(this.plot);
    // The zoom is in the address, and so holds for every chart.
    this.plot.on("plotly_relayout", (change) => {
      const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (change["xaxis.autorange"]) go({ zoom: null });
      else if (ends.some((end) => end != null)) {
        go({ zoom: this.plot.layout.xaxis.range.map((end) => Number(end.toFixed(2))).join() });
      }
    });
    // A double click undoes a zoom, so its first half must not leave the tab.
    let timer;
    this.plot.on("plotly_doubleclick", () => clearTimeout(timer));
    this.plot.on("plotly_click", ({ points: [{ x, data }], event }) => {
      clearTimeout(timer);
      const line = this.shownLines?.[data.meta];
      if (line && event.detail < 2) timer = setTimeout(() => this.onPoint?.(line, x), DOUBLE_CLICK_MS);
    });
  }
}

/** Keeps the charts that are still wanted. `make(key)` makes a new one. Returns them in order. */
export function arrange(container, charts, keys, make) {
  for (const [key, chart] of charts) {
    if (!keys.includes(key)) {
      chart.remove();
      charts.delete(key);
    }
  }
  return keys.map((key, index) => {
    if (!charts.has(key)) charts.set(key, make(key));
    const chart = charts.get(key);
    if (container.children[index] !== chart.root) container.insertBefore(chart.root, container.children[index]);
    return chart;
  });
}

function entry({ label, colour, dash = 0, values, errors }) {
  const stroke = el("i.stroke", { style: { borderTop: `2px ${DASHES[dash % 3][1]} ${colour}` } });
  const margin = errors?.at(-1) != null && el("span.muted", `± ${number(NORMAL_95 * errors.at(-1))}`);
  return el("span", stroke, el("span.name", { title: label }, label), el("b", number(values.at(-1))), margin);
}

function band({ steps, values, errors, colour }) {
  const known = [...steps.keys()].filter((i) => values[i] != null && errors[i] != null);
  const back = known.toReversed();
  return {
    x: [...known, ...back].map((i) => steps[i]),
    y: [...known.map((i) => values[i] + NORMAL_95 * errors[i]), ...back.map((i) => values[i] - NORMAL_95 * errors[i])],
    mode: "none",
    fill: "toself",
    fillcolor: `${resolved(colour)}26`,
    hoverinfo: "skip",
  };
}

/** An exponential moving average, corrected so that it does not start at 0. */
function smoothed(values, weight) {
  let [sum, mass] = [0, 0];
  return values.map((value) => {
    if (value == null) return null;
    [sum, mass] = [sum * weight + value, mass * weight + 1];
    return sum / mass;
  });
}
