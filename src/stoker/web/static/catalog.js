// The runs, kept up to date by asking for what has changed.
import { get, pause, post } from "./api.js";
import { useEffect, useRef, useState } from "./lib.js";

const POLL_MS = 1000;
let wake = () => {};

export const refreshRuns = () => wake();

// `watched.current` names the runs on the screen, which the server reads first.
export function useCatalog(watched) {
  const [catalog, setCatalog] = useState({ runs: null, opened: [], unread: 0 });
  useEffect(() => {
    const rows = new Map();
    let since = "", before = "", unconfirmed = [];
    document.addEventListener("visibilitychange", refreshRuns);
    (async () => {
      for (;;) {
        let rest = POLL_MS;
        const woken = new Promise((resolve) => (wake = resolve));
        try {
          if (document.hidden && since) {
            await woken;
            continue;
          }
          const { cursor, whole, runs, removed, ...news } = await post("runs", { since, watch: watched.current });
          // A server that has restarted knows little at first. Until it has read a run, the old row keeps the view in place.
          const sent = new Set(runs.map((run) => run.key));
          unconfirmed = (whole ? [...rows.keys()] : unconfirmed).filter((key) => !sent.has(key));
          [...removed, ...(news.unread ? [] : unconfirmed.splice(0))].forEach((key) => rows.delete(key));
          runs.forEach((run) => rows.set(run.key, run.state || run.error ? run : { ...rows.get(run.key), ...run }));
          if (cursor !== since || JSON.stringify(news) !== before) {
            const newestFirst = [...rows.values()].sort((a, b) => b.created - a.created || (a.key < b.key ? -1 : 1));
            setCatalog({ ...news, runs: newestFirst });
          }
          [since, before] = [cursor, JSON.stringify(news)];
          if (!rows.size && news.unread || watched.current.some((key) => rows.get(key)?.read < 1)) rest = 300;
        } catch (error) {
          const lost = error.status === 401 ? "The token has changed. Open the address that stoker ui printed." : "The server does not answer. Trying again…";
          setCatalog((old) => ({ ...old, lost }));
          [before, rest] = ["", 3 * POLL_MS];
        }
        await Promise.race([woken, pause(rest)]);
      }
    })();
  }, []);
  return catalog;
}

// What each of the runs has to chart, by key. A run is asked again only when its row says that this changed.
export function useDetails(runs) {
  const known = useRef(new Map()).current;
  const [, setLoads] = useState(0);
  useEffect(() => {
    for (const run of runs.filter((run) => !run.error)) {
      const entry = known.get(run.key) ?? {};
      if (entry.asking || ("details" in entry && entry.version === run.details)) continue;
      known.set(run.key, Object.assign(entry, { asking: true }));
      get("run", { run: run.key })
        .then((details) => Object.assign(entry, { details, version: run.details }), () => pause(3 * POLL_MS))
        .then(() => {
          entry.asking = false;
          setLoads((count) => count + 1);
        });
    }
  });
  return new Map(runs.map((run) => [run.key, known.get(run.key)?.details]).filter(([, details]) => details));
}
