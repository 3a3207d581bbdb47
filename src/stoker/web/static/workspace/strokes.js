// From the server's lines to what is drawn: smoothed, or joined into a group's mean and range.
import { runName } from "../format.js";
import { groupsOf, nthColour } from "../scope.js";

const BAND_POINTS = 300;
const SMOOTHING_STEPS = 300; // a weight applies once for this share of the x range, however dense the readings are

export const bandsOf = (scope) =>
  [...groupsOf(scope.selected, scope.by ?? "group")].map(([name, runs], index) => ({ name, runs, colour: nthColour(index) }));

export function extent(arrays) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (let index = 0; index < values.length; index++) {
      const value = values[index];
      if (value < low && value > -Infinity) low = value;
      if (value > high && value < Infinity) high = value;
    }
  }
  return [low, high];
}

// An exponential average over x, without the bias toward zero at its start.
export function smoothed(x, y, weight, range) {
  let [sum, total, before] = [0, 0, x[0]];
  return y.map((value, index) => {
    if (!Number.isFinite(value)) return value;
    const kept = weight ** ((Math.abs(x[index] - before) / (range || 1)) * SMOOTHING_STEPS);
    [sum, total, before] = [sum * kept + value, total * kept + 1, x[index]];
    return sum / total;
  });
}

// What stands of a run after its restarts, in the order of x.
function standing(lines) {
  const points = lines.flatMap((line) =>
    line.x.map((x, index) => ({ x, y: line.y[index], mean: (line.mean ?? line.y)[index] })).filter(({ x }) => !(x >= (line.redone_from ?? NaN))),
  );
  return points.filter(({ y }) => Number.isFinite(y)).sort((a, b) => a.x - b.x);
}

// The range is of the readings themselves, so a member's spike shows in it.
export function meanAndRange(members) {
  const places = [...new Set(members.flatMap((points) => points.map(({ x }) => x)))].sort((a, b) => a - b);
  const count = Math.min(places.length, BAND_POINTS);
  const x = Array.from({ length: count }, (_, index) => places[Math.round((index * (places.length - 1)) / Math.max(1, count - 1))]);
  const [sum, counts, low, high] = [0, 0, Infinity, -Infinity].map((value) => Array(count).fill(value));
  const widen = (index, value) => ([low[index], high[index]] = [Math.min(low[index], value), Math.max(high[index], value)]);
  for (const points of members) {
    let next = 0;
    x.forEach((at, index) => {
      for (; next < points.length && points[next].x <= at; next++) widen(index, points[next].y);
      const [before, after] = [points[next - 1], points[next]];
      if (!before || (!after && before.x < at)) return;
      const value = after ? before.mean + ((after.mean - before.mean) * (at - before.x)) / (after.x - before.x) : before.mean;
      widen(index, value);
      sum[index] += value;
      counts[index] += 1;
    });
  }
  return { x, y: sum.map((total, index) => total / counts[index]), low, high };
}

function runStrokes(run, lines, colour, byRank, alone) {
  const attempts = new Set(lines.map((line) => line.attempt)).size, ranks = [...new Set(lines.map((line) => line.rank))];
  return lines.map((line) => {
    const rank = byRank && line.ranks > 1 ? ` · rank ${line.rank ?? "unknown"}` : "", attempt = attempts > 1 ? ` · attempt ${line.attempt}` : "";
    const own = rank && alone ? nthColour(ranks.indexOf(line.rank)) : colour;
    const next = lines.find((one) => one.attempt > line.attempt && one.x.length && (!byRank || one.rank === line.rank));
    const resumes = line.redone_from != null && next ? [next.x[0], next.y[0]] : null;
    return { ...line, id: `${run.key} ${line.line}`, resumes, label: runName(run) + rank + attempt, name: runName(run) + rank, colour: own };
  });
}

export function strokesOf(linesByRun, scope, { band, smoothing, everyRank }) {
  const linesOf = (run) => linesByRun.get(run.key) ?? [];
  const strokes = band
    ? bandsOf(scope).map(({ name, runs, colour }) => {
        const charted = runs.filter((run) => linesOf(run).length), label = `${name} · mean of ${charted.length}`;
        const faults = charted.flatMap(linesOf).flatMap((line) => line.x.filter((_, index) => !Number.isFinite(line.y[index])));
        return { ...meanAndRange(charted.map((run) => standing(linesOf(run)))), id: name, label, name: label, colour, faults, members: charted.flatMap(linesOf) };
      })
    : scope.selected.toReversed().flatMap((run) => runStrokes(run, linesOf(run), scope.colours.get(run.key), everyRank, scope.selected.length === 1));
  const [low, high] = extent(strokes.map((stroke) => stroke.x));
  return strokes.filter((stroke) => stroke.x.length || stroke.faults?.length).map((stroke) => ({
    faults: stroke.x.filter((_, index) => !Number.isFinite(stroke.y[index])),
    ...stroke,
    smooth: smoothing ? smoothed(stroke.x, stroke.mean ?? stroke.y, smoothing, high - low) : null,
  }));
}
