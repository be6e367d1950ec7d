// The table of how each score became its advantage. It shows logged numbers, and works none out.

import { el, number, signed, table } from "./dom.js";

const has = (stage) => (episode) => episode.credit?.[stage] !== undefined;
const stage =
  (name, format = number) =>
  (episode) =>
    format(episode.credit?.[name]);
// The built-in estimators of whole episodes log their baseline. A user's is logged under its function's name, which
// may be any, "gae" too.
const isByPlugin = (episode) => has("relative")(episode) && !has("baseline")(episode);
const isBy =
  (...estimators) =>
  (episode) =>
    !isByPlugin(episode) && estimators.includes(episode.credit?.estimator);
const isByToken = (episode) =>
  has("estimator")(episode) && !has("relative")(episode) && !isBy("sft", "teacher")(episode);
const zeroed = (episode) => (episode.hack ? "hack" : episode.ending === "early_stop" ? "early stop" : null);
const isSilenced = (episode) =>
  episode.model_turns?.length > 0 && episode.model_turns.every((turn) => turn.penalty === "mask");
const isUnfinished = (episode) => episode.turn_rewards && episode.credit?.graded < episode.score;
const isOld = (episode) => episode.credit === undefined;

// A column is shown if `when` holds for any episode. `says` is its sentence under the table.
const COLUMNS = [
  {
    name: "Turn rewards",
    when: (e) => e.turn_rewards,
    cell: (e) => el("span.muted", e.turn_rewards?.map(number).join(", ")),
  },
  { name: "Score", when: (e) => !isBy("sft")(e), cell: (e) => number(e.score) },
  {
    name: "Counted as",
    when: (e) => e.accuracy != null && e.accuracy !== e.score,
    cell: (e) => number(e.accuracy),
    says: () => "Validation averages the reward's acc where there is one.",
  },
  {
    name: "× Rubric",
    when: (e) => (e.rubric ?? 1) !== 1,
    cell: (e) => number(e.rubric),
    says: () => "The rubrics scale the score.",
  },
  {
    name: "Graded",
    when: (e) => e.credit && (zeroed(e) || e.rubric !== 1 || isUnfinished(e)),
    cell: (e) => [zeroed(e) && el("span.tag.bad", zeroed(e)), number(e.credit?.graded)],
    says: (all) =>
      (all.some(zeroed) && "A hack or an early stop gets 0, or the group's lowest reward if that is negative.") ||
      (all.some(isUnfinished) && "The rest of an unfinished game counts as the worst result of the others."),
  },
  {
    name: "− Length penalty",
    when: has("length_penalty"),
    cell: (e) => (e.credit?.length_penalty === null ? el("span.muted", "gated") : number(e.credit?.length_penalty)),
    says: (all) =>
      all.some((e) => e.credit?.length_penalty === null) && "Too few passed for the length penalty to apply.",
  },
  {
    name: "− Overlong penalty",
    when: has("overlong_penalty"),
    cell: stage("overlong_penalty"),
  },
  {
    name: "− KL",
    when: has("kl_cost"),
    cell: stage("kl_cost"),
    says: () => "Each token costs its KL to the starting model, which is known once the step has been trained.",
  },
  {
    name: "Reward",
    when: (e) => e.reward !== null && !isBy("sft", "teacher")(e),
    cell: (e) => el("b", number(e.reward)),
  },
  {
    name: "− Baseline",
    when: has("baseline"),
    cell: stage("baseline"),
    says: (all) =>
      all.some(isBy("rloo"))
        ? "RLOO: the baseline is the mean of the other rewards."
        : `GRPO: the baseline is the ${all.some((e) => e.player != null) ? "same player's" : "group's"} mean reward.`,
  },
  {
    name: "− Greedy reward",
    when: has("greedy_reward"),
    cell: stage("greedy_reward"),
    says: () => "One more episode was greedy. It is not trained on.",
  },
  {
    name: "÷ Deviation",
    when: has("deviation"),
    cell: stage("deviation"),
    says: () => "The difference is divided by the rewards' standard deviation.",
  },
  {
    name: "Relative",
    when: (e) => has("relative")(e) && ["redistributed", "outcome_coef", "whitened"].some((name) => has(name)(e)),
    cell: stage("relative", signed),
    says: (all) => all.some(has("whitened")) && "The advantages are then whitened over the batch's tokens.",
  },
  {
    name: "Quality f",
    when: (e) => has("redistributed")(e) || (e.quality ?? 1) !== 1,
    cell: (e) => number(e.score === null ? null : e.quality),
  },
  {
    name: "After GAR",
    when: has("redistributed"),
    cell: stage("redistributed", signed),
    says: () => "GAR shares the passes' positive advantage out by f, and centres the group again.",
  },
  {
    name: "By turn",
    when: has("turn_advantages"),
    cell: (e) => e.credit?.turn_advantages?.map((value) => signed(value)).join(", "),
    says: () => "Each turn is trained with its own advantage. The episode's is that of its first turn.",
  },
  { name: "× Outcome weight", when: (e) => e.credit?.outcome_coef > 0, cell: stage("outcome_coef") },
  {
    name: "Advantage",
    when: (e) => e.advantage !== null && !isBy("sft", "teacher")(e),
    cell: (e, group) => [isSilenced(e) && el("span.tag.mask", "all masked"), advantageOf(e, group)],
    says: describeEstimator,
  },
  {
    name: "× Clean turns",
    when: has("scales"),
    cell: (e) => number(e.credit?.scales?.[0] ?? 1),
    says: () =>
      "The segment penalty then scales the advantage in each turn, with factors that hold for the whole batch.",
  },
  {
    name: "× Shaped turns",
    when: (e) => has("scales")(e) && isShaped(e),
    cell: (e) => number(isShaped(e) ? e.credit?.scales?.[1] : null),
  },
  {
    name: "+ Teacher's lead",
    when: has("teacher_kl"),
    cell: (e) => signed(e.credit?.teacher_kl == null ? null : -e.credit.teacher_kl),
    says: (all) =>
      (all.some(isBy("teacher")) ? "The score is not trained on: a token's advantage is" : "Each token also gets") +
      " the teacher's log-prob less the student's. The lead is the mean of that, with the sampler's log-probs for the student's.",
  },
];

const isShaped = (episode) => episode.model_turns.some((turn) => turn.penalty === "shape");

function describeEstimator(episodes) {
  if (episodes.some(isBy("gae"))) {
    return "GAE: the critic gives each token its own advantage, whitened over the batch. This is their mean.";
  }
  const name = episodes.find((episode) => episode.credit)?.credit.estimator;
  if (episodes.some(isByToken)) {
    return `The estimator ${name} gives each token its own advantage. This is their mean.`;
  }
  return episodes.some(isByPlugin) && `The estimator ${name} turns the group's rewards into advantages.`;
}

/** Where tokens have their own, it is known only once the step has been trained. Under a teacher alone, or in SFT, there is none. */
export function advantageOf(episode, group) {
  if (isBy("sft", "teacher")(episode) || episode.advantage === null) return null;
  if (isByToken(episode) && !group.isTrained) return el("span.muted", "pending");
  return el(`b.${episode.advantage > 0 ? "good" : episode.advantage < 0 ? "bad" : ""}`, signed(episode.advantage));
}

/** In a game of several players, each seat is an episode. */
export const nameOf = (episode, index) =>
  episode.player == null ? `Episode ${index + 1}` : `Game ${episode.game + 1}, player ${episode.player}`;

/** A column for each figure that the reward gave beside its score. */
function partColumns(episodes) {
  const names = new Set(episodes.flatMap((episode) => Object.keys(episode.extra ?? {})));
  const columnOf = (name) => ({
    name: el("span.part", { title: name }, name),
    when: (e) => e.extra?.[name] != null,
    cell: (e) => el("span.muted", number(e.extra?.[name])),
  });
  return [...names].map(columnOf);
}

export function creditTable(group, onChoose) {
  const { episodes, matches } = group;
  const columns = [...partColumns(episodes), ...COLUMNS].filter((column) => episodes.some(column.when));
  const unscored = `no score, so it ${group.set === "training" ? "is left out" : "counts as wrong"}`;
  const row = (episode, index) => {
    const cells =
      episode.score === null
        ? el("td.left.bad", { colSpan: Math.max(1, columns.length) }, `${episode.status}: ${unscored}`)
        : columns.map((column) => el("td", column.cell(episode, group)));
    const name = el("th", el("button.plain", nameOf(episode, index)));
    return el(
      `tr.${matches?.[index] === false ? "dimmed" : ""}`,
      { onclick: (event) => onChoose(index, event.target) },
      name,
      el("td", number(episode.response_length)),
      cells,
    );
  };
  const notes = [
    episodes[0].all_passed && "Every scored episode passed.",
    episodes[0].filtered && "The group was filtered, so nothing of it was trained.",
    episodes.some(isBy("sft")) && "SFT trains the model's turns as they are written. Nothing is scored.",
    group.set === "training" &&
      episodes.every(isOld) &&
      "This log has neither the stages in between nor the facts of each turn.",
    ...columns.map((column) => column.says?.(episodes)),
  ];
  const headings = ["", "Tokens", ...columns.map((column) => column.name)];
  return el("section.card.credit", table(headings, episodes.map(row)), el("p.muted", notes.filter(Boolean).join(" ")));
}
