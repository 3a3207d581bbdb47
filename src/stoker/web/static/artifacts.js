import { address, useGet } from "./api.js";
import { bytes, counted, runName, stamp } from "./format.js";
import { html, useEffect, useState } from "./lib.js";
import { Empty, Icon, Pairs, Problem, Search, Waiting } from "./parts.js";
import { Preview } from "./preview.js";
import { link, OF_A_SCOPE } from "./view.js";

const REFRESH_MS = 10_000;
const MAX_LISTED = 500;
const referenceOf = (run) => `${run.project}/${run.id}`;
const linkTo = (version) => link({ artifact: version.key, entry: null });

// What the maker used, the maker, this version, its users, and what they made.
function Lineage({ version, versions, runs }) {
  const runNode = (reference) => {
    const run = runs.find((one) => referenceOf(one) === reference);
    return run ? html`<a class="node run" href=${link({ ...OF_A_SCOPE, tab: "workspace", run: run.key })}>${runName(run)}</a>` : html`<span class="node run muted" title="This run is not here">${reference}</span>`;
  };
  const node = (one) => html`<a class="node ${one.key === version.key ? "current" : ""}" href=${linkTo(one)}>${one.name}:${one.version}</a>`;
  const others = versions.filter((one) => one.key !== version.key);
  const stages = [
    ["Inputs", others.filter((one) => one.used_by.includes(version.made_by)).map(node)],
    ["Made by", [version.made_by].filter(Boolean).map(runNode)],
    ["This version", [node(version)]],
    ["Used by", version.used_by.map(runNode)],
    ["Which made", others.filter((one) => version.used_by.includes(one.made_by)).map(node)],
  ];
  return html`<ol class="lineage" aria-label="Lineage">${stages.filter(([, nodes]) => nodes.length).map(([title, nodes]) => html`<li>
    <small class="muted">${title}</small>${nodes.slice(0, 12)}${nodes.length > 12 && html`<small class="muted">and ${nodes.length - 12} more</small>`}
  </li>`)}</ol>`;
}

function Version({ view, version, versions, runs }) {
  const { data, error } = useGet("artifact", { artifact: version.key });
  const shown = data?.entries.find((entry) => entry.path === view.get("entry") && !entry.reference);
  const row = (entry) => html`<tr class=${entry === shown ? "current" : ""}>
    <th scope="row">${entry.reference ? html`${entry.path} <span class="muted">→ ${entry.reference}</span>` : html`<a href=${link({ entry: entry.path })}><${Icon} name="file" /> ${entry.path}</a>`}</th>
    <td class="number">${entry.size != null && bytes(entry.size)}</td><td class="number muted"><code title=${entry.sha256}>${entry.sha256?.slice(0, 12)}</code></td>
  </tr>`;
  return html`<div class="stack">
    <section class="card">
      <header><h2 class="clip">${version.name}:${version.version}</h2>${version.aliases.map((alias) => html`<span class="tag">${alias}</span>`)}</header>
      <p class="muted">${version.type} · ${counted(version.files, "file")} · ${bytes(version.size)} · ${stamp(version.created)}</p>
      ${version.description && html`<p>${version.description}</p>`}
      <${Lineage} version=${version} versions=${versions} runs=${runs} />
      ${data && html`<${Pairs} values=${data.metadata} />`}
    </section>
    <section class="card">${error ? html`<${Problem}>${error}<//>` : data ? html`<table class="plain listing"><tbody>${data.entries.map(row)}</tbody></table>` : html`<${Waiting} />`}</section>
    ${shown && html`<${Preview} key=${shown.path} name=${shown.path} size=${shown.size} url=${address("artifact-file", { artifact: version.key, path: shown.path })} />`}
  </div>`;
}

export function ArtifactsTab({ view, scope }) {
  const [tick, setTick] = useState(0), { data, error } = useGet("artifacts", {}, tick);
  useEffect(() => {
    const timer = setInterval(() => document.hidden || setTick((count) => count + 1), REFRESH_MS);
    return () => clearInterval(timer);
  }, []);
  if (!data) return error ? html`<${Problem}>${error}<//>` : html`<${Waiting} />`;
  const here = new Set(scope.inScope.map(referenceOf)), narrow = view.has("run") || view.has("group"), word = (view.get("named") ?? "").toLowerCase();
  const related = data.versions.filter((one) => [one.made_by, ...one.used_by].some((run) => here.has(run)) || (!narrow && (view.get("project") ?? one.project) === one.project));
  if (!related.length) {
    return html`<${Empty} title="No artifacts"><p>Artifacts are versioned files, such as data sets and models, with the runs that made and used them.</p>
      <pre>${'artifact = stoker.Artifact("model", type="model")\nartifact.add_file("model.pt")\nrun.log_artifact(artifact)'}</pre><//>`;
  }
  const listed = related.filter((one) => `${one.name} ${one.type} ${one.aliases}`.toLowerCase().includes(word));
  const ordered = listed.toReversed().sort((a, b) => a.name.localeCompare(b.name) || a.project.localeCompare(b.project)).slice(0, MAX_LISTED);
  const version = data.versions.find((one) => one.key === view.get("artifact")) ?? ordered[0];
  const rows = (one, index) => html`
    ${(one.name !== ordered[index - 1]?.name || one.project !== ordered[index - 1].project) && html`<tr class="group"><th colspan="3" scope="rowgroup">${one.name} <span class="muted">${one.type} · ${one.project}</span></th></tr>`}
    <tr class=${one === version ? "current" : ""}>
      <th scope="row"><a href=${linkTo(one)} aria-label=${`${one.name}:${one.version}`}>${one.version} ${one.aliases.map((alias) => html`<span class="tag">${alias}</span>`)}</a></th>
      <td class="number">${one.error ? "damaged" : bytes(one.size)}</td><td class="number muted">${one.created && stamp(one.created).slice(0, 16)}</td>
    </tr>`;
  return html`<div class="toolbar"><${Search} view=${view} name="named" label="Find an artifact" /><span class="muted">${counted(listed.length, "version")}</span></div>
    <div class="scroller padded split">
      <section class="card"><table class="plain listing"><tbody>${ordered.map(rows)}</tbody></table></section>
      ${version?.error ? html`<${Problem}>${version.error}<//>` : version && html`<${Version} key=${version.key} view=${view} version=${version} versions=${data.versions} runs=${scope.runs} />`}
    </div>`;
}
