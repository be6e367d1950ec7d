// A group: its credit, the messages that its episodes share, and the episodes side by side.

import { advantageOf, creditTable, nameOf } from "./credit.js";
import { counted, el, highlighted, number } from "./dom.js";
import { conversation, tokenStrip, withImages } from "./messages.js";
import { ask, freshLink } from "./state.js";
import { colourBar } from "./tokens.js";

export const stepName = (set, step) => (set === "eval" ? `Evaluation ${step}` : `Step ${step}`);

/** Returns the group with its `episodes`, and the `tokens` of those that have any. */
export async function askGroup(run, set, step, id) {
  const found = await ask(`runs/${run.id}/groups/${step}/${id}`, { set });
  return { run: run.id, set, step, id, isTrained: set !== "training" || step <= run.curves.step, ...found };
}

/** The group may also have the `text` to mark, the `colour` of tokens, and which episodes the filters `matches`. */
export function groupView(group) {
  const { run, set, episodes, step, id } = group;
  const [first] = episodes;
  const shared = sharedLength(episodes);
  const facts = [
    stepName(set, step).toLowerCase(),
    first.source,
    counted(episodes.length, "episode"),
    first.harness && `harness ${first.harness}`,
    set === "training" && isSampled(first) && `staleness ${first.staleness}`,
  ];
  const history = first.task && freshLink({ tab: "tasks", run, set, task: first.task });
  return [
    el(
      "h2",
      set === "training" ? `Group ${id}` : `${set === "eval" ? "Task" : "Validation task"} ${id}`,
      facts.map((fact) => fact && el("small", fact)),
      history && el("a.link", { href: history }, `task ${first.task_index} across the run`),
      !group.isTrained && el("span.tag", "step not finished"),
    ),
    promptCard(group, shared),
    creditTable(group, reveal),
    colourBar(group),
    el(
      ".columns",
      episodes.map((episode, index) => episodeCard(group, episode, index, shared)),
    ),
  ];
}

export const promptCard = (group, shared) =>
  shared > 0 && el("section.card.prompt", conversation(group, group.episodes[0].prompt.slice(0, shared)));

function reveal(index, clicked) {
  const column = clicked.closest(".group").querySelectorAll(".episode")[index];
  column.scrollIntoView({ behavior: "smooth", block: "nearest", inline: "center" });
  column.focus({ preventScroll: true });
}

/** How many messages all episodes begin with, before any turn of the model. */
export function sharedLength(episodes) {
  const isShared = (message, index) =>
    episodes.every((episode) => {
      const isTurn = episode.model_turns?.some((turn) => turn.message === index) ?? message.role === "assistant";
      return !isTurn && JSON.stringify(episode.prompt[index]) === JSON.stringify(message);
    });
  const { prompt } = episodes[0];
  const end = prompt.findIndex((message, index) => !isShared(message, index));
  return end < 0 ? prompt.length : end;
}

// The turns of a transcript come from no weights.
const isSampled = (episode) => episode.credit?.estimator !== "sft";

export function episodeCard(group, episode, index, shared) {
  const turns = (episode.model_turns ?? []).map((turn, place, all) => ({
    ...turn,
    number: place + 1,
    logged: group.tokens[episode.member]?.[place],
    tokens: turn.versions.reduce((total, [, count]) => total + count, 0),
    versions: isSampled(episode) ? turn.versions : [],
    startsContext: place > 0 && !all.slice(0, place).some((earlier) => earlier.context === turn.context),
    treatment: episode.reward === null ? "untrained" : (turn.penalty ?? "trained"),
  }));
  const turnsOf = (branch) => turns.filter((turn) => turn.conversation === branch);
  const hasReplied = episode.response !== "" || episode.response_length > 0;
  const messages = [...episode.prompt, ...(hasReplied ? [{ role: "assistant", content: episode.response }] : [])];
  const branches = (episode.other_conversations ?? []).map((otherMessages, branch) =>
    folded(
      `Other conversation ${branch + 1}, with ${counted(turnsOf(branch).length, "turn")}`,
      conversation(group, otherMessages, turnsOf(branch)),
    ),
  );
  const texts = Object.entries(episode.artifacts ?? {}).map(([name, text]) => [`Artifact ${name}`, text]);
  if (episode.agent_output) texts.push(["The agent's last output", episode.agent_output]);
  return el(
    `article.card.episode.${group.matches?.[index] === false ? "dimmed" : ""}`,
    { tabIndex: -1 },
    el("h3", nameOf(episode, index), el("span.outcome", outcome(episode, group))),
    el(".tags", tags(episode)),
    tokenStrip(turns),
    episode.error && el("pre.problem", highlighted(episode.error, group.text)),
    episode.hack && el("pre.problem", "Hack: ", highlighted(episode.hack, group.text)),
    episode.judgement &&
      el(".judgement", el(".role", "The judge"), el("pre", highlighted(episode.judgement, group.text))),
    branches,
    conversation(group, messages, turnsOf(undefined), shared),
    texts.map(([name, text]) => artifact(group, name, text)),
  );
}

/** A screenshot is shown at once, and a text when its fold is opened. */
function artifact(group, name, text) {
  const isImage = /^\[image [0-9a-f]{24}\]$/.test(text);
  return el(
    "details",
    { open: isImage },
    el("summary", name),
    el("pre", withImages(group, text, isImage ? [text] : [])),
  );
}

function outcome(episode, group) {
  const advantage = advantageOf(episode, group);
  const isScored = episode.score !== null && isSampled(episode);
  return [isScored && `score ${number(episode.score)}`, advantage && [" → ", advantage]];
}

function tags(episode) {
  const { oldest_version: oldest, newest_version: newest } = episode;
  const { ending } = episode;
  return [
    episode.status !== "ok" && el("span.tag.bad", episode.status),
    !["finished", episode.status].includes(ending) && el("span.tag.shape", `ending: ${ending}`),
    episode.truncated && ending !== "length" && el("span.tag.shape", "a turn was cut off"),
    [...new Set(episode.flags)].map((flag) => el("span.tag.flag", flag)),
    episode.turns > 0 && el("span.tag", counted(episode.turns, "turn")),
    oldest != null &&
      isSampled(episode) &&
      el("span.tag", oldest === newest ? `weights v${oldest}` : `weights v${oldest} to v${newest}`),
  ];
}

const folded = (title, content) => el("details", el("summary", title), content);
