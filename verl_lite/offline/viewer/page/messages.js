// Messages, and beside each turn of the model what became of its tokens. A rule acts on a whole turn.

import { counted, el, highlighted } from "./dom.js";
import { addressWithToken } from "./state.js";
import { colouredTokens } from "./tokens.js";

const TREATMENTS = { trained: "trained", shape: "shaped", mask: "masked", untrained: "not trained" };
const PLACEHOLDER = /(\[image [0-9a-f]{24}\])/;
const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Of the messages from `start`. One that none of `turns` points to was read by the model, and is not trained. */
export function conversation(group, messages, turns = [], start = 0) {
  return messages.slice(start).map((message, offset) => {
    const index = start + offset;
    const messageTurns = turns.filter((turn) => turn.message === index);
    const isColoured = group.colour && messageTurns.some((turn) => turn.logged);
    return el(
      `.message.${messageTurns[0]?.treatment ?? ""}`,
      messageTurns.length ? messageTurns.map(turnHeading) : el(".role", roleOf(messages, index)),
      isColoured ? messageTurns.map((turn) => turn.logged && colouredTokens(group, turn)) : bodyOf(group, message),
    );
  });
}

function bodyOf(group, message) {
  return [
    message.reasoning_content && el("pre.reasoning", highlighted(text(message.reasoning_content), group.text)),
    message.content ? el("pre", withImages(group, text(message.content), message.images ?? [])) : null,
    message.tool_calls?.map((call) => toolCall(call, group.text)),
  ];
}

/** A placeholder becomes its image only if it is among `images`, so one that a model wrote stays text. */
export function withImages(group, content, images) {
  const pieceOf = (piece) => (images.includes(piece) ? image(group, piece) : highlighted(piece, group.text));
  return images.length ? content.split(PLACEHOLDER).map(pieceOf) : highlighted(content, group.text);
}

function image({ run, set, step }, placeholder) {
  const src = addressWithToken(`runs/${run}/images/${step}/${placeholder.slice("[image ".length, -1)}`, { set });
  const alt = "An image, which shows only if it fitted into trainer.logged_image_mb";
  return el("img", { src, alt, loading: "lazy", onclick: (event) => event.target.classList.toggle("enlarged") });
}

function roleOf(messages, index) {
  const { role, tool_call_id: id } = messages[index];
  if (role !== "tool") return role;
  const calls = messages.slice(0, index).findLast((message) => message.role === "assistant")?.tool_calls;
  const name = calls?.find((call) => call.id === id)?.function.name;
  return name ? `result of ${name}` : "result";
}

function toolCall({ function: { name, arguments: given } }, wanted) {
  return el(
    ".call",
    el("b", highlighted(name, wanted)),
    given.map(([key, value]) =>
      el("pre", el("span.muted", highlighted(key, wanted), ": "), highlighted(value, wanted)),
    ),
  );
}

function turnHeading(turn) {
  const versions = turn.versions.map(([version, count]) =>
    turn.versions.length > 1 ? `${count} by v${version}` : `v${version}`,
  );
  return el(
    ".role",
    el("b", `Turn ${turn.number}`),
    el(`span.tag.${turn.treatment}`, `${counted(turn.tokens, "token")} ${TREATMENTS[turn.treatment]}`),
    turn.flags?.map((flag) => el("span.tag.flag", flag)),
    turn.startsContext && el("span.tag", "new context"),
    el("span.versions", { title: "The weights that sampled it" }, versions.join(", ")),
  );
}

/** The generated tokens to scale: above, how each turn is trained; below, the weights that sampled them. */
export function tokenStrip(turns) {
  if (!turns.length) return null;
  const runs = [];
  for (const [version, count] of turns.flatMap((turn) => turn.versions)) {
    if (runs.at(-1)?.version === version) runs.at(-1).count += count;
    else runs.push({ version, count });
  }
  const piece = (turn) => {
    const title = `Turn ${turn.number} read ${turn.input_tokens} new tokens and wrote ${turn.tokens}: ${[TREATMENTS[turn.treatment], ...(turn.flags ?? [])].join(", ")}`;
    return el(`i.${turn.treatment}.${turn.flags ? "flagged" : ""}`, { title, style: { flexGrow: turn.tokens } });
  };
  const run = ({ version, count }) =>
    el("span", { title: `${counted(count, "token")} by v${version}`, style: { flexGrow: count } }, `v${version}`);
  return el(".strip", el(".turns", turns.map(piece)), el(".weights", runs.map(run)));
}
