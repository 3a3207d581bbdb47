import { useDetails } from "../catalog.js";
import { counted, number, stamp } from "../format.js";
import { html, useEffect, useLayoutEffect, useMemo, useRef, useState } from "../lib.js";
import { Choice, Empty, Icon, Problem, Search, Toggle, Waiting } from "../parts.js";
import { countIn, link, momentIn, oneOf, set } from "../view.js";
import { segmentsOf } from "./ansi.js";
import { LogWindow } from "./window.js";

const COLLAPSING = { same: "equal lines", alike: "lines that differ in numbers", off: "nothing" };
const NO_ANCHOR = { file: null, line: null, time: null, at: null, mark: null };
const NEAR_PX = 600;

function marked(text, matches) {
  const found = matches.map((match) => [text.indexOf(match), match]).filter(([at]) => at >= 0);
  if (!found.length) return [text];
  const [at, match] = found.sort((a, b) => a[0] - b[0] || b[1].length - a[1].length)[0];
  const rest = text.slice(at + match.length);
  return [text.slice(0, at), html`<mark>${match}</mark>`, ...marked(rest, rest.length < 2000 ? matches : [])];
}

function Line({ line, run, scope, current, stamps, ranks, restarts }) {
  const text = useMemo(() => segmentsOf(line.text).map(({ style, text }) => html`<span style=${style}>${marked(text, line.matches)}</span>`), [line]);
  const there = { ...NO_ANCHOR, focus: run.key, file: line.file, line: line.line, follow: null };
  const charted = { tab: "workspace", mark: "line", low: null, high: null, ...(scope.chosen.has(run.key) ? {} : { sel: [run.key] }) };
  return html`${restarts && html`<div class="attempt">Attempt ${line.attempt}</div>`}
    <div class="line ${line.error ? "error" : ""} ${current ? "current" : ""}" data-index=${line.index}>
      <a class="number" href=${link({ ...there, search: null, errors: null })} title=${`Link to ${line.file}:${line.line}`} tabindex=${current ? 0 : -1}>${run.source === "run" ? line.index + 1 : line.line}</a>
      <a class="curves" href=${link({ ...there, ...charted })} title="Show this moment on the curves" aria-label="Show this moment on the curves" tabindex=${current ? 0 : -1}><${Icon} name="curve" /></a>
      ${stamps && html`<time>${line.time && stamp(line.time)}</time>`}
      ${ranks && html`<span class="rank">${line.rank}</span>`}
      <span class="text">${text}${line.count > 1 && html`<span class="repeats">×${number(line.count)}</span>`}</span>
    </div>`;
}

// `jumps` counts the reader's requests to go to the anchor, from which they may have scrolled away.
function useLog(filters, anchor, jumps, version) {
  const [, setChanges] = useState(0), identity = JSON.stringify([filters, anchor, jumps]);
  const log = useMemo(() => new LogWindow(filters, version, () => setChanges((count) => count + 1)), [identity]);
  useEffect(() => {
    log.open(anchor);
    return () => log.close();
  }, [log]);
  return log;
}

// Keeps the same line under the reader's eyes as lines come and go at the ends.
function useScrolling(log, following, centred) {
  const box = useRef(), held = useRef({});
  const rows = () => [...box.current.querySelectorAll(".line")];
  const remember = () => {
    const { scrollTop, scrollHeight, clientHeight } = box.current, row = rows().find((one) => one.offsetTop >= scrollTop);
    const below = scrollHeight - scrollTop - clientHeight;
    Object.assign(held.current, { row, offset: row?.offsetTop - scrollTop, atEnd: below < 30 });
    if (!log.opened) return;
    if (below < NEAR_PX) log.extend(false);
    if (scrollTop < NEAR_PX) log.extend(true);
  };
  useLayoutEffect(() => {
    const { row, offset, atEnd, settled } = held.current, pane = box.current;
    const target = settled !== log && log.target != null && (pane.querySelector(".line.current") ?? rows().find((one) => one.dataset.index >= log.target));
    if (target) pane.scrollTop = target.offsetTop - (centred ? pane.clientHeight / 3 : 0);
    else if (settled !== log || (following && atEnd)) pane.scrollTop = pane.scrollHeight;
    else if (row?.isConnected && Math.abs(row.offsetTop - offset - pane.scrollTop) > 1) pane.scrollTop = row.offsetTop - offset;
    if (log.opened) held.current.settled = log;
    remember();
  });
  useEffect(() => {
    const pane = box.current, resizing = new ResizeObserver(() => following && held.current.atEnd && (pane.scrollTop = pane.scrollHeight));
    resizing.observe(pane);
    return () => resizing.disconnect();
  }, [following]);
  return [{ ref: box, onScroll: remember }, held.current];
}

export function LogsTab({ view, run, scope }) {
  const details = useDetails([run]).get(run.key), live = ["running", "hung"].includes(run.state);
  const collapse = oneOf(view, "collapse", Object.keys(COLLAPSING)), search = view.get("search") ?? "";
  const filters = { run: run.key, search, regex: view.has("regex"), errors: view.has("errors"), rank: countIn(view, "rank"), collapse };
  const moment = momentIn(view), linked = moment != null, filtered = search || filters.errors;
  const wasLive = useMemo(() => live, [search, filters.errors, !run.state]); // the run's end must not move the reader
  const anchor = moment ?? countIn(view, "at") ?? (filtered && !wasLive && !view.has("follow") ? 0 : "end");
  const following = anchor === "end" && view.get("follow") !== "0", [jumps, setJumps] = useState(0);
  const log = useLog(filters, anchor, jumps, run.log), [scrolling, held] = useScrolling(log, following, linked), [picked, pick] = useState();
  useEffect(() => log.update(run.log, following && held.atEnd));
  const jump = (changes) => (set({ ...NO_ANCHOR, follow: null, ...changes }), setJumps(jumps + 1));

  const chosen = picked?.log === log ? picked.index : linked ? log.target : null, isCurrent = (line) => line.index <= chosen && chosen <= line.last && chosen != null;
  const timed = log.lines.some((line) => line.time), stamps = timed && view.get("stamps") !== "0", ranks = (details?.ranks.length ?? 0) > 1;
  const offered = [...new Set([...(details?.ranks ?? []), filters.rank])].filter((rank) => rank != null);
  const pressed = (event) => {
    const stride = { j: 1, k: -1 }[event.key], at = log.lines.findIndex(isCurrent);
    const next = stride && (at < 0 ? log.lines.find((line) => line.index >= held.row?.dataset.index) : log.lines[at + stride]);
    if (!next || event.ctrlKey || event.metaKey) return;
    pick({ log, index: next.index });
    scrolling.ref.current.querySelector(`[data-index="${next.index}"]`).scrollIntoView({ block: "nearest" });
  };
  const nothing = log.total ? html`<${Empty} title="No line passes the filters" />`
    : html`<${Empty} title="No console lines"><p>${live ? "They show here as the run prints them." : "This run has readings at most: nothing that it printed was kept."}</p><//>`;
  const scanned = Math.round((100 * (log.after - log.before)) / (log.total || 1));
  return html`<div class="toolbar">
      <${Search} view=${view} name="search" label="Search the log" also=${NO_ANCHOR} />
      <${Toggle} view=${view} name="regex" title="Search with a regular expression" aria-label="Regular expression">.*<//>
      <${Toggle} view=${view} name="errors" also=${NO_ANCHOR}>Errors only<//>
      ${(ranks || filters.rank != null) && html`<${Choice} bare label="Rank" value=${filters.rank} options=${[["", "All ranks"], ...offered.map((rank) => [rank, `Rank ${rank}`])]} onPick=${(rank) => set({ rank })} />`}
      <${Choice} label="Collapse" value=${collapse} options=${Object.entries(COLLAPSING)} onPick=${(name) => set({ collapse: name })} />
      <${Toggle} view=${view} name="stamps" usually=${true} disabled=${!timed}>Timestamps<//>
      <${Toggle} view=${view} name="wrap" usually=${true}>Wrap<//>
      <button aria-pressed=${following} title="Stay at the end as lines come" onClick=${() => (following ? set({ follow: 0 }) : jump({ follow: 1 }))}>Follow</button>
    </div>
    ${log.error && html`<${Problem}>${log.error}<//>`}
    <div class="scroller log ${view.get("wrap") === "0" ? "" : "wrap"}" style=${{ "--digits": String(log.total).length }} tabindex="0" role="log" aria-live="off"
      aria-label="Console lines. J and K choose a line." onKeyDown=${pressed} ...${scrolling}>
      ${log.lines.map((line, index) => html`<${Line} key=${line.index} line=${line} run=${run} scope=${scope} current=${isCurrent(line)} stamps=${stamps} ranks=${ranks}
        restarts=${index > 0 && line.attempt !== log.lines[index - 1].attempt} />`)}
      ${!log.lines.length && !log.error && (log.busy || run.read < 1 ? html`<${Waiting}>${filtered ? "Searching…" : "Reading…"}<//>` : nothing)}
    </div>
    <footer class="toolbar">
      <button onClick=${() => jump({ at: 0 })}>Start</button>
      <input type="range" class="gap" aria-label="Position in the log" min="0" max=${log.total} value=${log.after >= log.total && held.atEnd ? log.total : held.row?.dataset.index ?? 0}
        onChange=${(event) => jump({ at: event.target.valueAsNumber })} />
      <button onClick=${() => jump({ follow: 1 })}>End</button>
      <span class="muted" role="status">${filtered && log.busy ? `Searched ${scanned}% of ` : ""}${counted(log.total, "line")}</span>
    </footer>`;
}
