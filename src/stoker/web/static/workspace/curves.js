// One chart's lines from the server. As a run goes on, only its new readings are fetched.
import { pause, post } from "../api.js";
import { numeric } from "../format.js";
import { useEffect, useRef, useState } from "../lib.js";

const MAX_GROWTH = 2; // times the points that were asked for. A longer line is fetched afresh, and so reduced again
const LEAST_REST_MS = 250;

// A browser has six connections for a server. Charts take two at a time, top first, and leave the rest for other requests.
const lanes = [Promise.resolve(), Promise.resolve()];

function inTurn(work) {
  const done = lanes.shift().then(work);
  lanes.push(done.catch(() => {}));
  return done;
}

function joined(old, line) {
  const [y, mean] = [line.y.map(numeric), line.mean?.map(numeric)];
  if (!line.appended || !old) return { ...line, y, mean };
  const means = (old.mean || mean) && [...(old.mean ?? old.y), ...(mean ?? y)];
  return { ...line, x: [...old.x, ...line.x], y: [...old.y, ...y], mean: means };
}

// `query` is as for the `curves` route, less the runs. Gives the lines by run, once those of `query` have come.
export function useCurves(query, runs, active) {
  const [loaded, setLoaded] = useState({ lines: null }), latest = useRef(), wake = useRef(() => {});
  const held = useRef({}), identity = JSON.stringify(query);
  latest.current = runs;
  useEffect(() => {
    if (!active) return;
    if (held.current.identity !== identity) held.current = { identity, lines: new Map(), versions: new Map() };
    const request = new AbortController(), { lines, versions } = held.current;
    const cursorsOf = (key) => (lines.get(key) ?? []).filter((line) => line.x.length < MAX_GROWTH * query.points).map((line) => [line.line, line.cursor]);
    (async () => {
      while (!request.signal.aborted) {
        const stale = latest.current.filter((run) => !versions.has(run.key) || versions.get(run.key) !== run.curves);
        if (!stale.length) {
          await new Promise((resolve) => (wake.current = resolve));
          continue;
        }
        try {
          const keys = stale.map((run) => run.key), cursors = Object.fromEntries(keys.map((key) => [key, Object.fromEntries(cursorsOf(key))]));
          const answer = await inTurn(() => post("curves", { ...query, runs: keys, cursors }, request.signal));
          for (const run of stale.filter((run) => !answer.unread.includes(run.key))) {
            const old = lines.get(run.key) ?? [], own = answer.lines.filter((line) => line.run === run.key);
            lines.set(run.key, own.map((line) => joined(old.find((one) => one.line === line.line), line)));
            versions.set(run.key, run.curves);
          }
          setLoaded({ lines: new Map(lines), query });
          await pause(LEAST_REST_MS);
        } catch (error) {
          if (request.signal.aborted) return;
          setLoaded((old) => ({ ...old, error: error.message }));
          await pause(3000);
        }
      }
    })();
    return () => {
      request.abort();
      wake.current();
    };
  }, [identity, active]);
  useEffect(() => wake.current(), [runs]);
  return loaded;
}
