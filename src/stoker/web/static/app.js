import { render } from "preact";
import { ArtifactsTab } from "./artifacts.js";
import { refreshRuns, useCatalog } from "./catalog.js";
import { DiagnosisTab } from "./diagnosis.js";
import { FilesTab } from "./files.js";
import { counted, runName } from "./format.js";
import { html, useEffect, useMemo, useRef } from "./lib.js";
import { LogsTab } from "./logs/tab.js";
import { Choice, Empty, Guarded, Icon, Problem, State, Waiting } from "./parts.js";
import { modeOf, RunsTab } from "./runs/tab.js";
import { scopeOf } from "./scope.js";
import { Sidebar } from "./sidebar.js";
import { useTheme } from "./theme.js";
import { go, link, OF_A_SCOPE, oneOf, useView } from "./view.js";
import { WorkspaceTab } from "./workspace/tab.js";

const TABS = {
  workspace: { label: "Workspace", Body: WorkspaceTab },
  runs: { label: "Runs", Body: RunsTab },
  logs: { label: "Logs", Body: LogsTab, ofOneRun: true },
  diagnosis: { label: "Diagnosis", Body: DiagnosisTab, ofOneRun: true },
  files: { label: "Files", Body: FilesTab, ofOneRun: true },
  artifacts: { label: "Artifacts", Body: ArtifactsTab },
};

function Crumbs({ view, scope }) {
  const run = view.has("run") ? scope.focused : null, project = run?.project ?? view.get("project"), group = run ? run.group : view.get("group");
  const named = (field, runs, now) => [...new Set([now, ...runs.map((one) => one[field])])].filter(Boolean).sort().map((name) => [name, name]);
  const groups = named("group", scope.runs.filter((one) => !project || one.project === project), group);
  const up = (changes) => link({ ...OF_A_SCOPE, ...changes });
  if (run) {
    return html`<nav class="crumbs" aria-label="Scope">
      <a class="clip" href=${up({ project, group: null })}>${project}</a><i>/</i>
      ${group && html`<a class="clip" href=${up({ project, group })}>${group}</a><i>/</i>`}
      <b class="clip">${runName(run)}</b><${State} run=${run} />
    </nav>`;
  }
  return html`<nav class="crumbs" aria-label="Scope">
    <${Choice} bare label="Project" value=${project} options=${[["", "All projects"], ...named("project", scope.runs, project)]} onPick=${(name) => go({ ...OF_A_SCOPE, project: name, group: null })} />
    ${groups.length > 0 && html`<i>/</i><${Choice} bare label="Group" value=${group} options=${[["", "All groups"], ...groups]} onPick=${(name) => go({ ...OF_A_SCOPE, group: name })} />`}
  </nav>`;
}

function NoRuns({ catalog }) {
  if (!catalog.runs) return html`<${Waiting} />`;
  if (catalog.unread) return html`<${Waiting}>Reading ${counted(catalog.unread, "file")}…<//>`;
  if (catalog.runs.length) return html`<${Empty} title="There is no such run here"><p>It may have been deleted. <a href="#">Show all runs</a></p><//>`;
  return html`<${Empty} title="No runs yet">
    <p>There is no run or training log in <code>${catalog.opened.join(", ")}</code>. One shows here as soon as it starts.</p>
    <pre>${"stoker train tiny data.path=book.txt   # train a small GPT\nstoker exec -- python train.py         # track any script\nstoker ui slurm-123.out logs/          # open logs as they are"}</pre>
  <//>`;
}

function useShortcuts() {
  useEffect(() => {
    addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input:not([type=checkbox]), textarea, select, dialog")) return;
      const tab = Object.keys(TABS)[Number(event.key) - 1];
      if (tab) go({ tab });
      else if (event.key === "/") (document.querySelector("main input[type=search]") ?? document.querySelector("input[type=search]"))?.focus();
      else return;
      event.preventDefault();
    });
  }, []);
}

function App() {
  const view = useView(), watched = useRef([]), catalog = useCatalog(watched), [theme, switchTheme] = useTheme();
  const scoping = ["project", "group", "run", "q", "sel", "by", "focus"].map((name) => view.getAll(name));
  const name = oneOf(view, "tab", Object.keys(TABS)), { label, Body, ofOneRun } = TABS[name], shown = useRef();
  const scope = useMemo(() => scopeOf(catalog.runs ?? [], view, ofOneRun && shown.current), [catalog.runs, JSON.stringify(scoping), ofOneRun]);
  const run = scope.focused, asked = view.get("run") || view.get("focus");
  if (!ofOneRun || !asked) shown.current = ofOneRun && run?.key;
  watched.current = [asked, ...(ofOneRun ? [run] : scope.selected).map((one) => one?.key)].filter(Boolean);
  useEffect(() => void refreshRuns(), [watched.current.join()]);
  const subject = (ofOneRun || view.has("run")) && run ? runName(run) : view.get("group") ?? view.get("project");
  useEffect(() => void (document.title = [label, subject, "Stoker"].filter(Boolean).join(" · ")), [label, subject]);
  useShortcuts();

  // One run needs no list, unless a filter or a selection leaves it out.
  const narrowed = !view.has("run") && (view.has("q") || view.has("sel") || !run);
  const listed = scope.inScope.length > (narrowed ? 0 : 1) && (name === "workspace" || ofOneRun || (name === "runs" && modeOf(view) === "diff"));
  const body =
    !scope.inScope.length && (name !== "artifacts" || !catalog.runs) ? html`<${NoRuns} catalog=${catalog} />`
    : ofOneRun && !run ? (asked ? html`<${NoRuns} catalog=${catalog} />` : html`<${Empty} title="No run passes the filter" />`)
    : html`${ofOneRun && run.error && html`<${Problem}>${run.error}<//>`}
        ${!(ofOneRun && run.error && !run.state && name !== "files") && html`<${Body} view=${view} scope=${scope} run=${run} theme=${theme} />`}`;
  return html`<button class="skip" onClick=${() => document.querySelector("main").focus()}>Skip to the content</button>
    <header class="top">
      <a class="brand" href="#"><img src="static/icon.svg" alt="" />Stoker</a>
      <${Crumbs} view=${view} scope=${scope} />
      <nav class="tabs" aria-label="Tabs">
        ${Object.entries(TABS).map(([tab, { label }], index) => html`<a href=${link({ tab })} aria-keyshortcuts=${index + 1} aria-current=${tab === name ? "page" : null}>${label}</a>`)}
      </nav>
      <span class="muted progress" role="status">${catalog.unread > 0 && `Reading ${counted(catalog.unread, "run")}…`}</span>
      <button class="quiet" aria-label="Switch between light and dark" title="Light or dark" onClick=${switchTheme}><${Icon} name="theme" /></button>
    </header>
    ${(catalog.lost || catalog.error) && html`<${Problem}>${catalog.lost || catalog.error}<//>`}
    <div class="frame">
      ${listed && html`<${Sidebar} view=${view} scope=${scope} picksOne=${ofOneRun} />`}
      <main tabindex="-1"><${Guarded} key=${`${name} ${ofOneRun && run?.key}`}>${body}<//></main>
    </div>`;
}

render(html`<${App} />`, document.body);
