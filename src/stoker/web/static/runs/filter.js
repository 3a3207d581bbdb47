// The filter box: words, and conditions such as lr<1e-3, tag:best or state!=failed. All must hold.
import { numeric } from "../format.js";
import { columnOf, own } from "./columns.js";

const COMPARISONS = {
  "<=": (a, b) => a <= b, ">=": (a, b) => a >= b, "!=": (a, b) => a !== b, "==": (a, b) => a === b,
  "=": (a, b) => a === b, ":": (a, b) => a === b, "<": (a, b) => a < b, ">": (a, b) => a > b,
};

function valuesOf(run, key) {
  if (key === "tag") return run.tags.length ? run.tags : [""];
  const exact = own(run.config, key) ?? own(run.summary, key) ?? columnOf(key).value(run);
  const byLastPart = () => Object.entries(run.config ?? {}).find(([name]) => name.endsWith(`.${key}`))?.[1];
  return [numeric(exact ?? byLastPart())].filter((value) => value != null);
}

function condition(key, sign, wanted) {
  const compare = COMPARISONS[sign], asNumber = wanted === "" ? NaN : Number(wanted);
  const holds = (value) =>
    typeof value === "number" && !Number.isNaN(asNumber) ? compare(value, asNumber) : !/[<>]/.test(sign) && compare(String(value).toLowerCase(), wanted.toLowerCase());
  return (run) => {
    const values = valuesOf(run, key);
    return values.length > 0 && (sign === "!=" ? values.every(holds) : values.some(holds));
  };
}

function mentions(word) {
  const fields = ["name", "state", "verdict", "project", "group", "tags", "notes"].map(columnOf);
  return (run) => [run.id, ...fields.map((field) => field.value(run))].join("\n").toLowerCase().includes(word.toLowerCase());
}

export function filterOf(text) {
  const terms = text.replace(/ *([<>=!]=?) */g, "$1").match(/(?:[^\s"]|"[^"]*"?)+/g) ?? [];
  const tests = terms.map((quoted) => {
    const term = quoted.replaceAll('"', ""), parts = term.match(/^(.+?)(<=|>=|!=|==|[=:<>])(.*)$/);
    if (!parts) return mentions(term);
    const [holds, named] = [condition(...parts.slice(1)), mentions(term)];
    return (run) => holds(run) || named(run); // a name may be lr=0.1
  });
  return (run) => tests.every((test) => test(run));
}
