// The charts that are shown first, in order, what each is called, and what its axis measures.

const HEADLINES = [
  [/^val-core\/acc\//, "Validation accuracy"],
  [/^val-core\/logprob\//, "Validation log-prob"],
  [/^dynsam\/score\/mean$/, "Score of all sampled episodes"],
  [/^dynsam\/avg@n$/, "Pass rate"],
  [/^critic\/score\/mean$/, "Score of trained episodes"],
  [/^actor\/sft_loss$/, "Loss"],
  [/^distill\/kl$/, "KL to the teacher"],
  [/^response_length\/mean$/, "Response length"],
  [/^actor\/entropy$/, "Entropy"],
  [/^actor\/grad_norm$/, "Gradient norm"],
  [/^critic\/vf_loss$/, "Value loss"],
  [/^train_infer_diff\/new_infer\/kl$/, "KL from sampler to trainer"],
  [/^train_infer_diff\/mean_abs$/, "Gap between trainer and sampler"],
  [/^dynsam\/equal_groups$/, "Groups with no signal"],
  [/^partial\/avg_staleness$/, "Staleness"],
  [/^share$/, "Share of the batch"],
  [/^agent\/tool_calls\/mean$/, "Tool calls"],
  [/^dynsam\/truncated\/seq_rate$/, "Truncated episodes"],
  [/^response_length\/clip_ratio$/, "Truncated among the trained"],
  [/^dynsam\/failed_attempt\/seq_rate$/, "Episodes that broke their reward"],
  [/^dynsam\/infra_error\/seq_rate$/, "Episodes without a score"],
  [/^timing_s\/step$/, "Seconds a step"],
];

// The first that matches a chart's name titles its axis.
const UNITS = [
  [/^timing_s\/|_s$|seconds$/, "seconds"],
  [/throughput$/, "tokens a second"],
  [/_gib\//, "GiB"],
  [/correlation$/, "correlation"],
  [/_rate$|_ratio|clipfrac|share|mfu|passrate|equal_groups|avg@n|weights_changed|\/ending\/|used_tools/, "share"],
  [/\/acc\//, "accuracy"],
  [/entropy|logprob|kl$|train_infer_diff|sft_loss/, "nats a token"],
  [/loss$/, "loss"],
  [/_length\/|tokens/, "tokens"],
  [/staleness/, "steps behind"],
  [/score/, "score"],
  [/reward/, "reward"],
  [/advantages/, "advantage"],
  [/grad_norm$/, "norm"],
  [/\/lr$/, "learning rate"],
  [/^ledger\/|groups/, "groups"],
  [/^agent\/|turn/, "an episode"],
];

export const unitOf = (chart) => UNITS.find(([pattern]) => pattern.test(chart))?.[1] ?? "value";

/** The chart that has the standard errors of another, if there is one. */
export function errorsOf(chart) {
  if (chart.startsWith("val-core/acc/")) return "val-aux/acc/stderr";
  return chart === "dynsam/score/mean" ? "dynsam/score/stderr" : null;
}

/** Each is `{ metric, chart, source }`. A metric's chart is its name without the source. */
export const metricsOf = (runs) =>
  runs.flatMap((run) =>
    Object.entries(run.curves.metrics).map(([metric, [chart, source]]) => ({ metric, chart, source })),
  );
export const chartsOf = (runs) => [...new Set(metricsOf(runs).map(({ chart }) => chart))].sort();
export const sourcesOf = (runs) => [...new Set(metricsOf(runs).flatMap(({ source }) => source ?? []))].sort();

export function headlinesOf(runs) {
  const charts = chartsOf(runs);
  return HEADLINES.flatMap(([pattern]) => charts.filter((chart) => pattern.test(chart)));
}

export const titleOf = (chart) => HEADLINES.find(([pattern]) => pattern.test(chart))?.[1];
