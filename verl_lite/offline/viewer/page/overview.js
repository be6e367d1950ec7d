// The first page: each run's state, alarms and use of time, and the charts that say whether it learns.

import { CurveGrid } from "./curve_grid.js";
import { counted, dot, el, patch } from "./dom.js";
import { chartsOf } from "./headlines.js";
import { ask, askCurves, freshLink } from "./state.js";
import { partsOf, STEP, TIME_CHARTS, totals } from "./time_parts.js";

// Where a list has several charts, the first that the runs have is shown.
const CHARTS = [
  ["dynsam/score/mean", "critic/score/mean", "actor/sft_loss"],
  ["dynsam/equal_groups"],
  ["dynsam/truncated/seq_rate", "response_length/clip_ratio"],
  ["response_length/mean"],
  ["actor/entropy"],
  ["train_infer_diff/mean_abs"],
  ["train_infer_diff/new_infer/kl"],
  ["partial/avg_staleness"],
  ["dynsam/failed_attempt/seq_rate"],
  ["dynsam/infra_error/seq_rate"],
];
// For each kind of alarm: its heading, the filters that find the episodes behind it, and the curves that raised it.
const ALARMS = {
  diverged: ["The learning rate is probably too high", {}, "actor/"],
  length: ["The reward seems to pay for length", { order: "highest" }, "length"],
  truncated: ["The token limit cuts most replies off", { status: "truncated" }, "truncated"],
  equal: ["Most groups give no signal", { status: "equal" }, "dynsam/passrate"],
  unscored: ["Many episodes get no score", { status: "unscored" }, "infra_error"],
  failed: ["Many episodes break their reward", { status: "failed" }, "failed_attempt"],
  tools: ["No tool is called", {}, "agent/"],
  entropy: ["Entropy is collapsing", { status: "tokens", colour: "entropy" }, "entropy"],
  gap: ["The trainer and the sampler disagree", { status: "tokens", colour: "gap" }, "train_infer_diff/"],
  masked: ["Most tokens are clipped", { status: "tokens", colour: "trained" }, "clipfrac"],
  still: ["The weights are not moving", {}, "actor/"],
  skipped: ["An update was skipped", { order: "highest" }, "grad_norm"],
};
// For each state of a run: the tone of its tag, and what it means.
const STATES = {
  starting: ["trained", "It is loading its models."],
  live: ["trained", "It is training."],
  finished: ["good", "It has made its last step."],
  stopped: ["shape", "A signal stopped it before its last step."],
  failed: ["bad", "An error ended it."],
  killed: ["bad", "It gave no more sign of life, and did not shut down."],
  ended: ["", "It is not running. Its folder does not say how it ended."],
};

export function stateTag({ status }) {
  if (!status?.state) return null;
  const [tone, title] = STATES[status.state];
  return el(`span.tag.${tone}`, { title }, status.state);
}

export function overviewTab() {
  const [verdicts, grid] = [el(".verdicts"), new CurveGrid()];

  async function show(runs) {
    const [alarms, times] = await Promise.all([
      Promise.all(runs.map((run) => ask(`runs/${run.id}/alarms`))),
      askCurves(runs, TIME_CHARTS),
    ]);
    patch(
      verdicts,
      runs.map((run, place) => verdict(run, alarms[place], times[place])),
    );
    const all = chartsOf(runs);
    const ofRuns = runs.map((run) => chartsOf([run]));
    const pick = (choices) => new Set(ofRuns.flatMap((own) => choices.find((name) => own.includes(name)) ?? []));
    const [reward, ...others] = CHARTS.map((choices) => [...pick(choices)]);
    await grid.show(runs, [...reward, ...all.filter((name) => name.startsWith("val-core/")), ...others.flat()]);
  }

  return { title: "Overview", root: el("", verdicts, grid.root), show };
}

function verdict(run, alarms, times) {
  const kinds = Object.keys(ALARMS); // Causes stand there before their effects.
  const sorted = alarms.toSorted((first, second) => kinds.indexOf(first.kind) - kinds.indexOf(second.kind));
  const { false: standing = [], true: over = [] } = Object.groupBy(sorted, (alarm) => alarm.is_over);
  const hasSteps = times[STEP].length > 0;
  const findings = el(
    "",
    el("h2", dot(run.colour), run.name, stateTag(run), el("small", STATES[run.status.state]?.[1])),
    run.status.error && el("pre.problem", run.status.error),
    standing.map((alarm) => alarmCard(run, alarm)),
    !standing.length && el("p.calm", hasSteps ? "No alarm stands." : "No step has finished."),
    over.length > 0 &&
      el(
        "details",
        el("summary", `${counted(over.length, "earlier alarm")} ${over.length > 1 ? "are" : "is"} over`),
        over.map((alarm) => alarmCard(run, alarm)),
      ),
  );
  return el("section.card.verdict", { key: run.id }, findings, hasSteps && totals(partsOf(times), run));
}

function alarmCard(run, { kind, text, source, first_step: first, last_step: last, is_over: isOver }) {
  const [heading, filters, metric] = ALARMS[kind];
  const episodes = freshLink({ tab: "episodes", run: run.id, source, first_step: first, last_step: last, ...filters });
  return el(
    `.alarm.${isOver ? "over" : ""}`,
    { key: `${kind} ${source}` },
    el("h3", heading, el("small", first === last ? `step ${last}` : `steps ${first} to ${last}`)),
    el("p", `${text[0].toUpperCase()}${text.slice(1)}.`),
    el("a.link", { href: episodes }, "See the episodes"),
    el("a.link", { href: freshLink({ tab: "curves", metric, source }) }, "See the curves"),
  );
}
