// Shows the chosen tab, and shows it again when the address or a run changes.

import { compareTab } from "./compare.js";
import { curvesTab } from "./curves.js";
import { colourOf, counted, dot, el, empty, fill, patch } from "./dom.js";
import { episodesTab } from "./episodes.js";
import { overviewTab, stateTag } from "./overview.js";
import { resultsTab } from "./results.js";
import { ask, currentState, go, linkTo, pin } from "./state.js";
import { tasksTab } from "./tasks.js";
import { timeTab } from "./time.js";

const POLL_MS = 2000;
// A tab has a `title`, a `root`, and `show(runs, state)`. One that `isOfOneRun` gets a list of one.
const tabs = new Map(
  Object.entries({
    overview: overviewTab(),
    curves: curvesTab(),
    episodes: episodesTab(),
    tasks: tasksTab(),
    results: resultsTab(),
    time: timeTab(),
    compare: compareTab(),
  }),
);
const part = (selector) => document.querySelector(selector);
let runs = [];
let known = null;
let queue = Promise.resolve();
let isQueued = false;

async function show() {
  const hasOnlyResults = runs.every((run) => run.results_stamp && run.curves.step == null && !run.config_stamp);
  const tab = tabs.get(currentState().tab) ?? tabs.get(hasOnlyResults ? "results" : "overview");
  const hidden = currentState().hide?.split(",") ?? [];
  const visible = runs.filter((run) => !hidden.includes(run.id));
  if (tab.isOfOneRun && !currentState().run) pin({ run: (visible[0] ?? runs[0]).id });
  const state = currentState();
  const chosen = tab.isOfOneRun ? runs.filter((run) => run.id === state.run) : visible;
  const choose = ({ id }) => {
    if (tab.isOfOneRun) return go({ run: id, group: null });
    go({ hide: (hidden.includes(id) ? hidden.filter((other) => other !== id) : [...hidden, id]).join() });
  };
  const link = ([name, linked]) =>
    el("a", { href: linkTo({ tab: name }), ariaCurrent: linked === tab ? "page" : null }, linked.title);
  patch(part("#tabs"), [...tabs].map(link));
  patch(
    part("#runs"),
    runs.map((run) => runButton(run, chosen.includes(run), () => choose(run))),
  );
  patch(
    part("#problems"),
    runs.map(problemOf).map((text) => text && el("p", text)),
  );

  const readable = chosen.filter((run) => !run.error);
  if (!readable.length) {
    const isUnknown = tab.isOfOneRun && !chosen.length;
    return fill(
      part("main"),
      empty(`${isUnknown ? `The run ${state.run} is not among these. ` : ""}Choose a run above.`),
    );
  }
  if (!tab.root.isConnected) fill(part("main"), tab.root);
  await tab.show(readable, state);
}

function runButton(run, isChosen, onclick) {
  const step = run.curves?.step != null && el("small", `step ${run.curves.step}`);
  const properties = { key: run.id, onclick, ariaPressed: String(isChosen) };
  return el("button.run", properties, dot(run.colour), el("span", run.name), step, stateTag(run));
}

function problemOf({ name, error, curves }) {
  return (
    error ??
    (curves.unreadable > 0 && `${name}: ${counted(curves.unreadable, "line")} of metrics.jsonl cannot be read.`)
  );
}

/** One at a time, so that a slow answer never replaces a later one. */
function showSoon() {
  if (isQueued || !runs.length) return queue;
  isQueued = true;
  queue = queue.then(async () => {
    isQueued = false;
    try {
      await show();
    } catch (error) {
      part("#problems").append(el("p", error.message));
      known = null; // so the next poll tries again
    }
    if (!isQueued) part("main").ariaBusy = null;
  });
  return queue;
}

async function poll() {
  const summaries = await ask("runs").catch((error) => {
    if (error.cause) patch(part("#problems"), el("p", error.message)); // as when the server has a new token
    known = null;
    return null;
  });
  patch(part("#connection"), dot(summaries ? "var(--good)" : "var(--bad)"), summaries ? "connected" : "no connection");
  if (summaries && JSON.stringify(summaries) !== known) {
    known = JSON.stringify(summaries);
    runs = summaries.map((run, index) => ({ ...run, colour: colourOf(index) }));
    document.title = `${runs.map((run) => run.name).join(", ")} · verl-lite`;
    await showSoon();
  }
}

async function keepPolling() {
  if (!document.hidden || !runs.length) await poll();
  setTimeout(keepPolling, POLL_MS);
}

addEventListener("hashchange", () => {
  part("main").ariaBusy = "true";
  showSoon();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showSoon);
keepPolling();
