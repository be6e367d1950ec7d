// The Tasks tab: the tasks that got better or worse, and one task from its first logged attempt to its latest.

import { arrange, Chart } from "./chart.js";
import { colourOf, counted, el, empty, field, number, patch, setChoices, signed, table } from "./dom.js";
import { SETS } from "./filters.js";
import { askGroup, episodeCard, promptCard, sharedLength, stepName } from "./group.js";
import { sourcesOf } from "./headlines.js";
import { ask, freshLink, go, linkTo } from "./state.js";

export function tasksTab() {
  const sets = el("select", { onchange: () => go({ set: sets.value, task: null }) });
  const sources = el("select", { onchange: () => go({ source: sources.value, task: null }) });
  const [top, plots, rest, charts] = [el(""), el(""), el(".task"), new Map()];
  const root = el("", el(".toolbar", field("In", sets), field("Source", sources)), top, plots, rest);

  /** The server reads a few logs for each request. Returns null if the reader goes elsewhere meanwhile. */
  async function askUntilRead(path, query) {
    const address = location.hash;
    while (address === location.hash) {
      const answer = await ask(path, query);
      if (!answer.unread) return answer;
      patch(top, empty(`Reading the logs. ${counted(answer.unread, "file")} to go…`));
    }
    return null;
  }

  async function show([run], state) {
    const set = state.set ?? (run.episodes.sets.includes("validation") ? "validation" : "training");
    setChoices(sets, Object.entries(SETS), set);
    setChoices(sources, [["", "all"], ...sourcesOf([run]).map((name) => [name, name])], state.source ?? "");
    const key = JSON.stringify([run.id, set, state.task]);
    if (rest.firstChild?.key !== key) {
      arrange(plots, charts, []);
      patch(rest);
    }
    if (state.task) return showTask(run, set, state.task, key);
    const changes = await askUntilRead(`runs/${run.id}/tasks`, { set, source: state.source });
    if (!changes) return;
    const { better, worse, same } = changes.counts;
    if (!better && !worse && !same) return patch(top, empty(`No task was logged in two steps of ${SETS[set]}.`));
    const summary = `From their first logged attempt to their latest: ${better} better, ${worse} worse, ${same} the same.`;
    patch(top, el("p.summary", summary));
    patch(
      rest,
      el(
        ".pair",
        { key },
        changeList("Better", changes.better, better, set),
        changeList("Worse", changes.worse, worse, set),
      ),
    );
  }

  async function showTask(run, set, task, key) {
    const history = await askUntilRead(`runs/${run.id}/tasks/${encodeURIComponent(task)}`, { set });
    if (!history) return;
    const { attempts } = history;
    const back = el("a.link", { href: linkTo({ task: null }) }, "All tasks");
    if (!attempts.length)
      return patch(top, back, empty(`The logs of ${SETS[set]} have no scored attempt at this task.`));
    const ends = [...new Set([attempts[0], attempts.at(-1)])];
    const groups = await Promise.all(ends.map(({ step, group }) => askGroup(run, set, step, group)));
    if (groups.some((group) => !group.episodes.length)) return; // A resume has just moved it, and the next poll knows.
    const shared = sharedLength(groups.flatMap((group) => group.episodes));
    const linkOf = ({ step, group }) => freshLink({ tab: "episodes", run: run.id, set, group: `${step}/${group}` });
    const side = (group, place) =>
      el(
        "section",
        el(
          "h2",
          ends.length === 1 ? "The only attempt" : place ? "Latest" : "First",
          el("a.link", { href: linkOf(ends[place]) }, stepName(set, group.step).toLowerCase()),
          el("small", `mean ${number(ends[place].score)}`),
        ),
        group.episodes.map((episode, index) => episodeCard(group, episode, index, shared)),
      );
    patch(top, el("h2", "One task", el("small", attempts[0].source), back));
    patch(rest, el(".task", { key }, promptCard(groups[0], shared), el(".pair", groups.map(side))));

    const onPoint = (line, step) => location.assign(line.links[line.steps.indexOf(step)]);
    const [chart] = arrange(
      plots,
      charts,
      [key],
      () => new Chart("Its attempts", { unit: "score", height: 130, onPoint }),
    );
    const [steps, values] = [attempts.map(({ step }) => step), attempts.map(({ score }) => score)];
    await chart.lines([
      { label: "mean of the group", colour: colourOf(0), steps, values, links: attempts.map(linkOf) },
    ]);
  }

  return { title: "Tasks", isOfOneRun: true, root, show };
}

function changeList(heading, tasks, count, set) {
  const row = ({ task, title, source, first_score: first, score }) =>
    el(
      "tr",
      { key: task },
      el("td.question", el("a.link", { href: linkTo({ task, set }), title }, title || task)),
      el("td.whole.muted", source),
      el("td.whole", `${number(first)} → ${number(score)}`),
      el(`td.${score > first ? "good" : "bad"}`, signed(score - first)),
    );
  return el(
    "section.card",
    el("h2", heading, count > tasks.length && el("small", `the ${tasks.length} largest changes of ${count}`)),
    tasks.length ? table(["Task", "Source", "Score", "Change"], tasks.map(row)) : empty("There are none."),
  );
}
