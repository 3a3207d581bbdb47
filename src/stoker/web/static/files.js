import { address, useGet } from "./api.js";
import { bytes, counted, runName, stamp } from "./format.js";
import { html } from "./lib.js";
import { Empty, Icon, Problem, Waiting } from "./parts.js";
import { Preview } from "./preview.js";
import { link } from "./view.js";

function Entry({ entry, current }) {
  const name = html`<${Icon} name=${entry.kind === "folder" ? "folder" : "file"} /> ${entry.name}`;
  return html`<tr class=${current ? "current" : ""}>
    <th scope="row">${entry.kind === "blocked" ? html`<span class="muted">${name} (not a plain file within what was opened)</span>` : html`<a href=${link({ path: entry.path + (entry.kind === "folder" ? "/" : "") })}>${name}</a>`}</th>
    <td class="number">${entry.size != null && bytes(entry.size)}</td>
    <td class="number muted">${entry.modified && stamp(entry.modified).slice(0, 16)}</td>
  </tr>`;
}

// In the URL, a folder's path ends in a slash.
export function FilesTab({ view, run }) {
  const path = view.get("path") ?? "", parts = run.source === "log" ? [] : path.split("/").slice(0, -1);
  const { data, error } = useGet("files", { run: run.key, path: parts.join("/") }, `${run.readings} ${run.lines} ${run.state}`);
  const shown = data?.entries.find((entry) => entry.path === path && entry.kind === "file");
  return html`<nav class="toolbar crumbs" aria-label="Folder">
      <a href=${link({ path: null })}>${runName(run)}</a>
      ${parts.map((part, depth) => html`<i>/</i><a href=${link({ path: `${parts.slice(0, depth + 1).join("/")}/` })}>${part}</a>`)}
      <span class="gap" /><code class="muted clip">${run.path}</code>
    </nav>
    <div class="scroller padded split">
      <section class="card">
        ${error ? html`<${Problem}>${error}<//>` : !data ? html`<${Waiting} />` : !data.total ? html`<${Empty} title="This folder is empty" />`
          : html`<table class="plain listing"><tbody>${data.entries.map((entry) => html`<${Entry} entry=${entry} current=${entry === shown} />`)}</tbody></table>`}
        ${data?.total > data?.entries.length && html`<${Waiting}>The first ${data.entries.length} of ${counted(data.total, "file")}.<//>`}
      </section>
      ${shown ? html`<${Preview} key=${path} name=${shown.name} size=${shown.size} url=${address("file", { run: run.key, path })} />` : html`<${Empty} title="Choose a file"><p>Text, pictures and videos show here. Any file can be downloaded.</p><//>`}
    </div>`;
}
