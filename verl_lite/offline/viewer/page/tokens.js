// A turn's tokens, coloured by one of the numbers that the sampler or the trainer had for them.

import { colourOf, counted, el, fill, number } from "./dom.js";
import { go } from "./state.js";

const STRONGEST = 65; // the percentage of a colour at the end of its scale, on which text is still readable
const SMALLEST_GAP = 0.01; // The scale of gaps never ends below this, or rounding would look like a fault.
const FATES = { trained: "var(--accent)", clipped: "var(--bad)", rejected: "var(--warn)", "not trained": null };

const tint = (colour, share) =>
  `color-mix(in srgb, ${colour} ${Math.round(STRONGEST * Math.min(1, share))}%, transparent)`;
const gapOf = (token) =>
  token.logprob == null || token.sampler_logprob == null ? null : token.logprob - token.sampler_logprob;

function fateOf(token) {
  if (token.weight === undefined) return "not trained";
  return token.weight === 0 ? "rejected" : token.clipped ? "clipped" : "trained";
}

const rising = (end) => ({ marks: [0, end / 2, end], colourOf: (value) => tint("var(--series-1)", value / end) });

function diverging(values, leastEnd) {
  const end = values.reduce((largest, value) => Math.max(largest, Math.abs(value)), leastEnd);
  const colour = (value) => tint(value > 0 ? "var(--good)" : "var(--bad)", Math.abs(value) / end);
  return { marks: [-end, 0, end], colourOf: colour };
}

// Each colouring has a token's value, which is null if unknown, and a scale for the values of a whole group.
const COLOURINGS = {
  logprob: {
    label: "log-probability",
    valueOf: (token) => token.logprob ?? token.sampler_logprob,
    scale: () => rising(-6),
  },
  entropy: { label: "entropy", valueOf: (token) => token.entropy, scale: () => rising(4) },
  gap: { label: "trainer − sampler", valueOf: gapOf, scale: (values) => diverging(values, SMALLEST_GAP) },
  advantage: { label: "advantage", valueOf: (token) => token.advantage, scale: (values) => diverging(values, 1e-9) },
  version: {
    label: "policy version",
    valueOf: (token) => token.version,
    scale: (values) => ({
      marks: [...new Set(values)].sort((first, second) => first - second),
      colourOf: (version) => tint(colourOf(version), 0.6),
    }),
  },
  trained: {
    label: "trained or clipped",
    valueOf: fateOf,
    scale: () => ({ marks: Object.keys(FATES), colourOf: (fate) => FATES[fate] && tint(FATES[fate], 0.6) }),
  },
};

/** A turn is logged as columns. This returns one object for each token. */
const tokensOf = (columns) =>
  columns.text.map((_, index) => Object.fromEntries(Object.entries(columns).map(([name, all]) => [name, all[index]])));

const scales = new WeakMap(); // by group

function scaleOf(group) {
  if (!scales.has(group)) {
    const { valueOf, scale } = COLOURINGS[group.colour];
    const values = Object.values(group.tokens).flat().flatMap(tokensOf).map(valueOf);
    scales.set(group, scale(values.filter((value) => value != null)));
  }
  return scales.get(group);
}

export const isColouring = (name) => Object.hasOwn(COLOURINGS, name);

/** The choice of a colouring, with its scale. */
export function colourBar(group) {
  const logged = Object.keys(group.tokens).length;
  if (!logged) {
    if (!group.colour) return null;
    const isPending = !group.isTrained && group.episodes.some((episode) => episode.has_tokens);
    const others = "This group's tokens were not logged. The status “has tokens” finds those that were.";
    return el(".colours", isPending ? "Its tokens arrive once the step has been trained." : others);
  }
  const button = (name, label) =>
    el("button", { ariaPressed: String(name === group.colour), onclick: () => go({ colour: name }) }, label);
  const scale = group.colour && scaleOf(group);
  const swatch = (mark) =>
    el("span", { style: { background: scale.colourOf(mark) ?? "" } }, typeof mark === "string" ? mark : number(mark));
  return el(
    ".colours",
    "Colour by",
    button(null, "nothing"),
    Object.entries(COLOURINGS).map(([name, { label }]) => button(name, label)),
    scale && el("span.scale", scale.marks.map(swatch)),
    logged < group.episodes.length && el("small", `Logged for ${logged} of ${group.episodes.length} episodes.`),
  );
}

/** Pointing at a token, or moving to it with the arrow keys, shows its numbers. */
export function colouredTokens(group, turn) {
  const tokens = tokensOf(turn.logged);
  const { valueOf } = COLOURINGS[group.colour];
  const spans = tokens.map((token) => {
    const value = valueOf(token);
    const background = (value != null && scaleOf(group).colourOf(value)) || "";
    const span = el("span", { style: { background } }, token.text);
    // A line break, or a part of a character, has no width of its own to colour or to point at.
    if (/^[\p{C}\p{M}]*$/u.test(token.text)) span.dataset.sign = token.text.includes("\n") ? "↵" : "·";
    return span;
  });
  const readout = el("dl.readout", { ariaLive: "polite" });
  let chosen = -1;

  function choose(index) {
    if (!spans[index]) return;
    spans[chosen]?.classList.remove("chosen");
    chosen = index;
    spans[index].classList.add("chosen");
    const row = ([name, value]) => value != null && [el("dt", name), el("dd", String(value))];
    fill(readout, Object.entries(factsOf(tokens[index])).map(row));
  }

  function onkeydown(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.altKey) return;
    event.preventDefault();
    choose(chosen + move);
  }

  const onpointerover = (event) => choose(spans.indexOf(event.target));
  const missing = turn.tokens - tokens.length;
  return el(
    ".tokens",
    { key: JSON.stringify([group.colour, turn.logged]), isFixed: true },
    el("pre", { tabIndex: 0, onkeydown, onpointerover }, spans),
    missing > 0 && el("small", `The last ${counted(missing, "token")} did not fit into trainer.logged_tokens.`),
    readout,
  );
}

function factsOf(token) {
  return {
    token: JSON.stringify(token.text),
    "sampler's log-prob": token.sampler_logprob,
    "trainer's log-prob": token.logprob,
    gap: gapOf(token)?.toPrecision(3),
    entropy: token.entropy,
    advantage: token.advantage,
    "weight in the loss": token.weight,
    "policy version": token.version,
    fate: fateOf(token),
  };
}
