// The Episodes tab: filters, the groups that they find, and the chosen one.

import { counted, el, empty, highlighted, number, patch } from "./dom.js";
import { exportButtons } from "./exports.js";
import { filterBar, FILTERS, SETS } from "./filters.js";
import { askGroup, groupView, stepName } from "./group.js";
import { sourcesOf } from "./headlines.js";
import { Search } from "./search.js";
import { ask, currentState, goWhileTyping, linkTo, pin } from "./state.js";
import { isColouring } from "./tokens.js";

const GROUPS_A_PAGE = 40;
const keyOf = (group) => `${group.step}/${group.id}`;

export function episodesTab() {
  const [bar, count, list, detail] = [filterBar(), el("span.count"), el("aside.groups"), el("section.group")];
  const exports = exportButtons(() => ({ run: view.run.id, filters: view.filters }));
  const root = el("", bar.root, el(".found", count, exports.elements), el(".browser", list, detail));
  let words = null; // the flags and the endings
  let view = null; // the run, the state and the filters that are shown
  let shown = null; // the search whose groups are listed
  let latest = null; // After a live update this is a newer one, which takes over when it is done.
  let opened = null;

  async function show([run], state) {
    words ??= await ask("words");
    const set = state.set ?? run.episodes.sets[0] ?? "training";
    const filters = { set, ...Object.fromEntries(FILTERS.map((name) => [name, state[name]])) };
    const isSameSelection = JSON.stringify([run.id, filters]) === JSON.stringify([view?.run.id, view?.filters]);
    view = { run, state, filters };
    if (!isSameSelection) {
      list.scrollTop = 0;
      exports.forget();
    }

    const order = state.order ?? "latest";
    const brief = order === "latest" && !FILTERS.some((name) => state[name]) ? 1 : null;
    const query = { ...filters, order, brief, limit: Number(state.limit) || GROUPS_A_PAGE };
    const key = JSON.stringify([run.id, query, run.episodes.stamp]);
    if (key !== latest?.key) await startSearch(run, query, key, isSameSelection && shown?.query.order === order);
    await render();
  }

  async function startSearch(run, query, key, isRefresh) {
    if (latest) latest.isCancelled = true;
    const search = new Search(run.id, query);
    latest = search;
    await search.readOn();
    search.key = key;
    if (!isRefresh || search.isDone || !shown.isDone) shown = search;
    const onNews = () => {
      search.isCancelled = !root.isConnected; // It starts again with the tab, and the server has kept what it read.
      if (search.isCancelled) search.key = null;
      if (search.isDone) shown = search;
      return root.isConnected && shown === search && render();
    };
    search.finish(onNews).catch((error) => {
      search.key = null;
      patch(count, el("span.problem", error.message));
    });
  }

  async function render() {
    const { run, state, filters } = view;
    const sources = new Set([...sourcesOf([run]), ...shown.groups.map((group) => group.source)]);
    bar.show(currentState(), filters.set, { ...words, source: [...sources].sort() });
    patch(count, describe(shown));
    exports.offerFor(filters.set);

    // Once it is in the address, the first group stays open when newer ones arrive.
    const first = shown.groups.length ? keyOf(shown.groups[0]) : null;
    const isFirstKnown = shown.isDone || shown.query.order === "latest";
    if (!state.group && first && isFirstKnown && isCurrent(state)) {
      pin({ set: filters.set, group: first }); // The default set changes once a starting run has trained.
      Object.assign(state, currentState());
    }
    const key = state.group ?? first;
    const showMore = () => goWhileTyping(list, { limit: shown.query.limit + GROUPS_A_PAGE });
    patch(
      list,
      Object.entries(shown.unreadable).map(([name, lines]) =>
        el("p.problem", `${counted(lines, "line")} of ${name} cannot be read.`),
      ),
      shown.groups.map((group, i) => [
        group.step !== shown.groups[i - 1]?.step && el("h3", stepName(filters.set, group.step)),
        groupLink(group, key, filters),
      ]),
      shown.hasMore && el("button", { onclick: showMore }, "Show more"),
    );
    if (key) return open(key);
    opened = null;
    patch(detail, empty(whyEmpty(run, filters.set, shown)));
  }

  async function open(key) {
    const { run, state, filters } = view;
    const matches = shown.groups.find((group) => keyOf(group) === key)?.episodes.map((episode) => episode.matches);
    const place = JSON.stringify([run.id, filters.set, key, filters.text]);
    const wanted = JSON.stringify([place, matches, state.colour, run.episodes.stamp, run.curves.step]);
    if (wanted === opened) return;
    opened = wanted;
    const [step, id] = key.split("/").map(Number);
    const found = await askGroup(run, filters.set, step, id).catch((error) => {
      opened = null;
      throw error;
    });
    if (wanted !== opened) return;
    const group = { ...found, matches, text: filters.text, colour: isColouring(state.colour) ? state.colour : null };
    const isNew = detail.firstChild?.key !== place;
    const gone = `${stepName(filters.set, step)} has no group ${id}. A resumed run repeats steps.`;
    patch(detail, group.episodes.length ? el("", { key: place }, groupView(group)) : empty(gone));
    if (isNew) revealMatch(detail);
  }

  return { title: "Episodes", isOfOneRun: true, root, show };
}

const isCurrent = (state) => JSON.stringify(state) === JSON.stringify(currentState());

function describe({ query, isDone, nextStep, episodeCount, groupCount }) {
  if (query.brief && nextStep !== null) return null;
  const found = `${counted(episodeCount, "episode")} in ${counted(groupCount, "group")}`;
  return isDone ? found : `${found} so far. Searching on from step ${nextStep}…`;
}

function whyEmpty(run, set, search) {
  if (!search.isDone) return "Searching…";
  if (run.episodes.sets.includes(set)) return "No episode matches the filters.";
  return set === "training"
    ? "This run has logged no episodes yet."
    : `This run has logged no episodes of ${SETS[set]}.`;
}

/** Opens the folds around the matches, and scrolls to the first. The page itself moves only if no field is typed in. */
function revealMatch(detail) {
  const marks = [...detail.querySelectorAll("mark")];
  for (const mark of marks) mark.closest("details")?.setAttribute("open", "");
  const first = marks.find((mark) => !mark.closest(".dimmed"));
  if (!first) return;
  const [x, y] = [scrollX, scrollY];
  first.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (document.activeElement.matches("input")) scrollTo(x, y);
}

function groupLink(group, openKey, { set, text }) {
  const isFiltered = group.episodes[0].marks.includes("filtered");
  const key = keyOf(group);
  return el(
    "a",
    { key, href: linkTo({ set, group: key }), ariaCurrent: key === openKey ? "true" : null },
    el(".about", el("span.name", group.source), el("span", isFiltered && "filtered · ", `#${group.id}`)),
    el(".title", group.title),
    group.excerpt && el(".excerpt", highlighted(group.excerpt, text)),
    el(".marks", group.episodes.map(square)),
  );
}

/** A square that is as full as the reward. */
function square({ reward, marks, matches }) {
  const title = `reward ${number(reward)}, ${marks.join(", ")}`;
  const kind = reward === null ? "unscored" : marks.includes("hack") || reward < 0 ? "bad" : "";
  const level = el("i", { style: { height: `${100 * Math.min(1, Math.abs(reward ?? 0))}%` } });
  return el(`span.mark.${kind}.${matches ? "" : "dimmed"}`, { title }, level);
}
