// A stretch of a log that grows at either end as the reader scrolls, and never holds more than a screenful of pages.
import { get } from "../api.js";

const PAGE = 150;
const MAX_LINES = 600;
const MAX_BACKLOG = 2000; // a follower that is further behind than this jumps to the end

export class LogWindow {
  // `filters` are the parameters of the `log` route. `changed` is called whenever there is more to show.
  constructor(filters, version, changed) {
    Object.assign(this, { filters, version, changed, request: new AbortController(), lines: [], before: 0, after: 0, total: 0, busy: true });
  }

  close() {
    this.request.abort();
  }

  // `anchor` is "end", a line's index, or the parameters of the `moment` route.
  open(anchor) {
    this.anchor = anchor;
    return this.guarded(async () => {
      const index = typeof anchor === "object" ? (await get("moment", { run: this.filters.run, ...anchor }, this.request.signal)).index : anchor;
      this.target = typeof index === "number" ? index : null;
      this.before = this.after = this.target;
      if (this.target == null) this.before = this.after = this.total = (await get("log", { run: this.filters.run, limit: 1 }, this.request.signal)).total;
      else await this.load(false);
      await this.load(true);
      this.opened = true;
    });
  }

  extend(backward) {
    if (!this.busy && !this.error && (backward ? this.before > 0 : this.after < this.total)) this.guarded(() => this.load(backward));
  }

  // `version` changes with the log. Lines that are held may have changed too: the last one may have been finished or
  // redrawn, another file's lines merged in before it, or the file replaced.
  update(version, following) {
    if (this.busy || version === this.version) return;
    this.version = version;
    if (!this.opened) return void this.open(this.anchor);
    this.guarded(async () => {
      const tail = this.lines.slice(-2), page = await this.page(tail[0]?.index ?? this.after, 2);
      const differs = ({ index, text }, row) => page.lines[row] ? page.lines[row].index !== index || page.lines[row].text !== text : page.next > index;
      const jumps = page.total < this.after || (following && page.total - this.after > MAX_BACKLOG), changed = tail.findIndex(differs);
      this.total = page.total;
      if (jumps) {
        Object.assign(this, { lines: [], before: this.total, after: this.total, target: null });
        await this.load(true);
      } else if (changed === 0) {
        const { lines, next } = await this.page(this.lines[0].index, this.lines.length);
        Object.assign(this, { before: this.lines[0].index, lines, after: next });
      } else if (changed === 1) {
        Object.assign(this, { lines: [...this.lines.slice(0, -2), ...page.lines], after: page.next });
      }
    });
  }

  page(start, limit, backward = false) {
    return get("log", { ...this.filters, start, backward, limit }, this.request.signal);
  }

  async guarded(work) {
    this.busy = true;
    try {
      await work();
      this.error = null;
    } catch (error) {
      this.error = error.message;
    }
    this.busy = false;
    if (!this.request.signal.aborted) this.changed();
  }

  // A request scans for a limited time, so a rare match can take several.
  async load(backward) {
    for (let found = 0, ended = false; !ended && found < PAGE / 3; ) {
      const page = await this.page(backward ? this.before : this.after, PAGE, backward);
      const count = this.lines.length;
      this.lines = backward ? this.joined(page.lines, this.lines) : this.joined(this.lines, page.lines);
      [found, ended, this.total] = [found + this.lines.length - count, page.ended, page.total];
      this[backward ? "before" : "after"] = page.next;
      this.trim(backward);
      this.changed();
    }
  }

  // Repeats may run on from one page into the next.
  joined(earlier, later) {
    const [last, first] = [earlier.at(-1), later[0]], { collapse } = this.filters;
    const likeness = ({ text }) => (collapse === "alike" ? text.replace(/\d/g, "") : text);
    if (collapse === "off" || !last || !first || likeness(last) !== likeness(first)) return [...earlier, ...later];
    return [...earlier.slice(0, -1), { ...last, count: last.count + first.count, last: first.last }, ...later.slice(1)];
  }

  trim(backward) {
    if (this.lines.length <= MAX_LINES) return;
    this.lines = backward ? this.lines.slice(0, MAX_LINES) : this.lines.slice(-MAX_LINES);
    if (backward) this.after = this.lines.at(-1).last + 1;
    else this.before = this.lines[0].index;
  }
}
