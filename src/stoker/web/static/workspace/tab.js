// A panel for each metric, in sections. Only panels on the screen fetch and draw.
import { get, useLoaded } from "../api.js";
import { useDetails } from "../catalog.js";
import { runName } from "../format.js";
import { html, useEffect, useMemo, useRef, useState } from "../lib.js";
import { Choice, Dialog, Empty, Guarded, Icon, Problem, Search, Toggle, Waiting } from "../parts.js";
import { namesDiffer } from "../runs/columns.js";
import { canvasColours } from "../theme.js";
import { go, link, momentIn, numberIn, oneOf, set } from "../view.js";
import { Chart } from "./chart.js";
import { Media } from "./media.js";
import { xInWords } from "./pointing.js";

const AXES = { step: "Step", tokens: "Tokens", relative: "Relative time", wall: "Wall time" };
const ROLES = { train_loss: "Training loss", eval_loss: "Evaluation loss" };
const MAX_PANELS = 1000;

function panelsOf(runs, details) {
  const panels = new Map();
  for (const run of runs) {
    const { metrics = [], system = [], media = {} } = details.get(run.key) ?? {};
    for (const [names, kind] of [[metrics, "chart"], [Object.keys(media), "media"], [system, "system"]]) {
      for (const name of names) {
        const id = `${kind === "media"} ${name}`;
        panels.get(id)?.runs.push(run) ?? panels.set(id, { id, name, title: name, kind, runs: [run] });
      }
    }
  }
  // Losses that go by different names share a chart too.
  const joint = Object.entries(ROLES).filter(([role]) => namesDiffer(runs, role));
  const jointPanel = ([role, title]) => ({ id: role, name: `@${role}`, title, kind: "chart", runs: runs.filter((run) => run.roles?.[role]) });
  return [...joint.map(jointPanel), ...panels.values()];
}

// The losses lead in a section of their own, and the host's load comes last.
function sectionsOf(panels, runs) {
  const losses = Object.keys(ROLES).map((role) => (namesDiffer(runs, role) ? `@${role}` : runs.find((run) => run.roles?.[role])?.roles[role]));
  const sections = new Map([["losses", losses.flatMap((name) => panels.filter((panel) => panel.kind === "chart" && panel.name === name))]]);
  const led = new Set(sections.get("losses")), last = (panel) => (panel.kind === "system" ? 2 : Number(panel.name.startsWith("_")));
  for (const panel of panels.filter((panel) => !led.has(panel)).sort((a, b) => last(a) - last(b))) {
    const title = panel.name.indexOf("/") > 0 ? panel.name.split("/")[0] : panel.kind === "media" ? "media" : "metrics";
    sections.get(title)?.push(panel) ?? sections.set(title, [panel]);
  }
  return [...sections].filter(([, own]) => own.length);
}

function Panel({ panel, big, ...shared }) {
  const card = useRef(), [visible, setVisible] = useState(Boolean(big)), [seen, setSeen] = useState(false);
  useEffect(() => {
    if (big) return;
    let timer;
    const changed = (entries) => {
      const showing = entries.at(-1).isIntersecting;
      clearTimeout(timer); // what only flies past in a scroll is not drawn
      timer = setTimeout(() => (setVisible(showing), showing && setSeen(true)), showing ? 20 : 0);
    };
    const observer = new IntersectionObserver(changed, { root: card.current.closest(".scroller"), rootMargin: "150px" });
    observer.observe(card.current);
    return () => (observer.disconnect(), clearTimeout(timer));
  }, []);
  const Body = panel.kind === "media" ? Media : Chart;
  return html`<article ref=${card} class="card panel ${big ? "big" : ""}" aria-label=${panel.title}>
    ${seen || big
      ? html`<${Guarded}><${Body} name=${panel.name} title=${panel.title} runs=${panel.runs} visible=${visible} big=${big} ...${shared} /><//>`
      : html`<header><h3 class="clip">${panel.title}</h3></header><div class="canvas" tabindex="0" />`}
  </article>`;
}

function Section({ title, panels, view, ...shared }) {
  const folded = view.getAll("fold"), open = !folded.includes(title);
  return html`<section>
    <h2><button class="quiet" aria-expanded=${open} onClick=${() => set({ fold: open ? [...folded, title] : folded.filter((one) => one !== title) })}>
      <${Icon} name="fold" />${title}<span class="muted">${panels.length}</span>
    </button></h2>
    ${open && html`<div class="panels ${title === "losses" ? "leading" : ""}">${panels.map((panel) => html`<${Panel} key=${panel.id} panel=${panel} ...${shared} />`)}</div>`}
  </section>`;
}

// The moment of a log line or a finding that the user came from.
function useMoment(view, run) {
  const step = numberIn(view, "mark"), asked = view.has("mark") && run;
  const query = step == null ? momentIn(view) : { x: step };
  const load = async (signal) => (asked && query ? get("moment", { run: run.key, ...query }, signal) : null);
  const { data } = useLoaded(load, JSON.stringify([asked?.key, query]));
  return useMemo(() => data?.x && { kind: "moment", x: data.x, name: runName(run), label: "the moment that you came from" }, [data]);
}

function Toolbar({ view, settings, ranked }) {
  const { axis, smoothing, low, moment } = settings;
  return html`<div class="toolbar">
    <${Search} view=${view} name="find" label="Find a chart" />
    <${Choice} label="x axis" value=${axis} options=${Object.entries(AXES)} onPick=${(x) => set({ x, low: null, high: null })} />
    <label class="choice"><span>Smoothing</span>
      <input type="range" aria-label="Smoothing" min="0" max="0.99" step="0.01" value=${smoothing} onInput=${(event) => set({ smooth: event.target.valueAsNumber || null })} /><output>${smoothing.toFixed(2)}</output>
    </label>
    <${Toggle} view=${view} name="log">Log scale<//>
    ${!view.has("run") && html`<${Toggle} view=${view} name="band" also=${{ ranks: null, by: view.get("by") ?? "group" }} title="The mean and range of each group">Group mean<//>`}
    ${ranked && html`<${Toggle} view=${view} name="ranks" also=${{ band: null }} title="One line a rank">All ranks<//>`}
    <${Toggle} view=${view} name="marks" usually=${true} title="▼ finding   ◆ checkpoint   ┆ restart   × not finite">Marks<//>
    ${low != null && html`<button class="primary" onClick=${() => go({ low: null, high: null })}>Reset zoom</button>`}
    ${moment?.x[axis] != null && html`<span class="chip"><a href=${link({ tab: view.get("file") ? "logs" : "diagnosis" })}>${xInWords(axis, moment.x[axis])} of ${moment.name}</a>
      <button class="quiet" aria-label="Remove the marker" onClick=${() => set({ mark: null })}><${Icon} name="close" /></button></span>`}
  </div>`;
}

export function WorkspaceTab({ view, scope, run, theme }) {
  const runs = scope.selected, details = useDetails(runs), colours = useMemo(canvasColours, [theme]), moment = useMoment(view, run);
  const low = numberIn(view, "low"), high = numberIn(view, "high"), zoomed = low != null && high != null && low < high;
  const chosen = {
    axis: oneOf(view, "x", Object.keys(AXES)), low: zoomed ? low : null, high: zoomed ? high : null,
    smoothing: Math.max(0, Math.min(0.99, numberIn(view, "smooth") ?? 0)), logarithmic: view.has("log"),
    band: view.has("band") && !view.has("run"), everyRank: view.has("ranks"), marks: view.get("marks") !== "0",
  };
  const settings = useMemo(() => ({ ...chosen, colours, moment }), [JSON.stringify(chosen), colours, moment]);
  const panels = panelsOf(runs, details), words = (view.get("find") ?? "").toLowerCase().split(/[\s|,]+/).filter(Boolean);
  const found = panels.filter((panel) => !words.length || words.some((word) => panel.title.toLowerCase().includes(word)));
  const shared = { scope, details, settings }, big = panels.find((panel) => panel.name === view.get("big"));
  const nothing =
    !runs.length ? html`<${Empty} title="No run is selected"><p>Tick runs in the list on the left to chart them.</p><//>`
    : panels.length ? html`<${Empty} title="No chart has that name" />`
    : runs.some((one) => !one.error && (one.read < 1 || !details.has(one.key))) ? html`<${Waiting}>Reading…<//>`
    : html`<${Empty} title="No readings yet"><p>Charts appear when a run logs a number. Its <a href=${link({ tab: "logs" })}>log</a> and <a href=${link({ tab: "diagnosis" })}>diagnosis</a> may say why it has not.</p><//>`;
  return html`<${Toolbar} view=${view} settings=${settings} ranked=${settings.everyRank || runs.some((one) => one.ranks > 1)} />
    <div class="scroller padded workspace">
      ${runs.filter((one) => one.error).slice(0, 3).map((one) => html`<${Problem}>${runName(one)}: ${one.error}<//>`)}
      ${found.length ? sectionsOf(found.slice(0, MAX_PANELS), runs).map(([title, own]) => html`<${Section} key=${title} title=${title} panels=${own} view=${view} ...${shared} />`) : nothing}
      ${found.length > MAX_PANELS && html`<${Waiting}>${found.length - MAX_PANELS} more charts. Find one by its name.<//>`}
    </div>
    ${big && html`<${Dialog} wide title=${big.title} onClose=${() => set({ big: null })}><${Panel} big panel=${big} ...${shared} /><//>`}`;
}
