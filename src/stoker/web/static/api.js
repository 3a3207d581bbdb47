// Requests to the server. Addresses are relative, so the page works under any prefix.
import { useEffect, useState } from "./lib.js";

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function address(route, query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((one) => [name, one]));
  return `api/${route}?${new URLSearchParams(pairs.filter(([, value]) => value != null))}`;
}

async function answer(url, options) {
  for (;;) {
    const response = await fetch(url, options);
    const content = await response.json().catch((error) => {
      if (error.name === "AbortError") throw error;
      return { error: `The server answered ${response.status}.` };
    });
    if (response.status === 200 && !content.error) return content;
    if (response.status !== 202) throw Object.assign(new Error(content.error), { status: response.status });
    await pause(200); // the run is still being read
  }
}

// No answer, a proxy's in its place, or a token that has changed. The page's banner says so.
const isOutage = (error) => error instanceof TypeError || [401, 502, 503, 504].includes(error.status);

// It waits for a server or a tunnel that is down.
export async function get(route, query = {}, signal) {
  for (;;) {
    try {
      return await answer(address(route, query), { signal });
    } catch (error) {
      if (!isOutage(error)) throw error;
    }
    await pause(2000);
  }
}

export const post = (route, body, signal) =>
  answer(`api/${route}`, { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" }, signal });

// `load` runs again when `identity` or `version` changes. Across versions, the old data stays until the new has come.
export function useLoaded(load, identity, version) {
  const [state, setState] = useState({});
  useEffect(() => {
    const request = new AbortController();
    load(request.signal).then(
      (data) => request.signal.aborted || setState({ identity, data }),
      (error) => request.signal.aborted || setState({ identity, error: error.message }),
    );
    return () => request.abort();
  }, [identity, version]);
  return state.identity === identity ? state : {};
}

export const useGet = (route, query, version) => useLoaded((signal) => get(route, query, signal), address(route, query), version);

export function download(url, name) {
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
}
