// A search of a run's episodes. The server reads a few steps for each request, and this joins its answers.

import { ask } from "./state.js";

function byRank(first, second) {
  const place = first.rank.findIndex((value, index) => value !== second.rank[index]);
  return place < 0 ? 0 : second.rank[place] - first.rank[place];
}

export class Search {
  groups = []; // the first `query.limit` of those that were found
  groupCount = 0;
  episodeCount = 0;
  unreadable = {};
  isDone = false;
  isCancelled = false;

  /** With `query.brief`, it stops once it has enough groups, and so counts nothing. */
  constructor(run, query) {
    this.run = run;
    this.query = query;
    this.nextStep = query.last_step;
  }

  get hasMore() {
    return this.groupCount > this.groups.length || (this.isDone && this.nextStep !== null);
  }

  async readOn() {
    const slice = await ask(`runs/${this.run}/groups`, { ...this.query, last_step: this.nextStep });
    this.groups = [...this.groups, ...slice.groups].sort(byRank).slice(0, this.query.limit);
    this.groupCount += slice.group_count;
    this.episodeCount += slice.episode_count;
    Object.assign(this.unreadable, slice.unreadable);
    this.nextStep = slice.next_step;
    this.isDone = this.nextStep === null || Boolean(this.query.brief && this.groups.length >= this.query.limit);
  }

  /** Reads to the end, unless it is cancelled, and calls `onNews` after each answer. */
  async finish(onNews) {
    while (!this.isDone && !this.isCancelled) {
      await this.readOn();
      if (!this.isCancelled) await onNews();
    }
  }
}
