// Lines, bands and marks on a uPlot canvas. uPlot's own series share one x array, which runs do not.

const DOTS_UP_TO = 25; // readings of a line

function trace(ctx, stroke, values, scene, wanted) {
  let [drawing, count] = [false, 0];
  ctx.beginPath();
  stroke.x.forEach((x, index) => {
    const top = scene.toY(values[index]);
    if (!Number.isFinite(top) || !wanted(x, index)) return void (drawing = false);
    if (!drawing) ctx.moveTo(scene.toX(x) - 0.01, top); // so a reading between two gaps is a dot
    ctx.lineTo(scene.toX(x), top);
    drawing = true;
    count += 1;
  });
  ctx.stroke();
  return count;
}

function drawBand(ctx, stroke, scene) {
  const edge = (values) => stroke.x.map((x, index) => [scene.toX(x), scene.toY(values[index])]).filter(([, top]) => Number.isFinite(top));
  ctx.beginPath();
  [...edge(stroke.low), ...edge(stroke.high).reverse()].forEach((point) => ctx.lineTo(...point));
  ctx.globalAlpha = 0.2;
  ctx.fill();
}

function drawStroke(ctx, stroke, scene) {
  const redone = (x) => x >= (stroke.redone_from ?? NaN), stands = (x) => !redone(x);
  ctx.strokeStyle = ctx.fillStyle = stroke.colour;
  if (stroke.low) drawBand(ctx, stroke, scene);
  // A line of one device pixel is drawn many times faster, and a dense line looks no worse for it.
  const dense = stroke.x.length > scene.width / scene.ratio / 3;
  ctx.lineWidth = dense ? 1 : 1.6 * scene.ratio;
  ctx.globalAlpha = 0.3;
  if (stroke.redone_from != null) trace(ctx, stroke, stroke.y, scene, (x, index) => redone(x) || redone(stroke.x[index + 1]));
  ctx.globalAlpha = stroke.smooth ? 0.25 : 1;
  const count = trace(ctx, stroke, stroke.y, scene, stands);
  const last = stroke.x.findLastIndex(stands);
  if (stroke.resumes && last >= 0) { // a sparse curve goes on unbroken across a restart
    ctx.globalAlpha = stroke.smooth && dense ? 0.25 : 1;
    trace(ctx, { x: [stroke.x[last], stroke.resumes[0]] }, [stroke.y[last], stroke.resumes[1]], scene, () => true);
  }
  for (const [index, x] of count <= DOTS_UP_TO ? stroke.x.entries() : []) {
    ctx.beginPath();
    ctx.arc(scene.toX(x), scene.toY(stroke.y[index]), 2.2 * scene.ratio, 0, 7);
    if (stands(x)) ctx.fill();
  }
  if (stroke.smooth) {
    [ctx.globalAlpha, ctx.lineWidth] = [1, 1.6 * scene.ratio];
    trace(ctx, stroke, stroke.smooth, scene, stands);
  }
}

function shape(ctx, left, top, size, corners) {
  ctx.beginPath();
  corners.forEach(([across, down]) => ctx.lineTo(left + across * size, top + down * size));
  ctx.fill();
}

function upright(ctx, left, scene, dashes, alpha) {
  ctx.setLineDash(dashes.map((length) => length * scene.ratio));
  ctx.globalAlpha = alpha;
  ctx.beginPath();
  ctx.moveTo(left, scene.top);
  ctx.lineTo(left, scene.top + scene.height);
  ctx.stroke();
  ctx.setLineDash([]);
  ctx.globalAlpha = 1;
}

function drawMark(ctx, mark, scene) {
  const left = scene.toX(mark.x), size = 4 * scene.ratio, { colours } = scene;
  const colour = mark.kind === "moment" ? colours.accent : mark.severity === "error" ? colours.bad : mark.severity || mark.kind === "alert" ? colours.warn : mark.colour;
  ctx.strokeStyle = ctx.fillStyle = colour;
  [ctx.lineWidth, ctx.globalAlpha] = [scene.ratio * (mark.kind === "moment" ? 2 : 1), 1];
  if (mark.kind === "checkpoint") return shape(ctx, left, scene.top + scene.height - size, size * 0.85, [[0, -1], [1, 0], [0, 1], [-1, 0]]);
  if (mark.kind === "restart") return upright(ctx, left, scene, [4, 3], 0.8);
  if (mark.kind === "moment") return upright(ctx, left, scene, [], 0.9);
  upright(ctx, left, scene, [1, 3], 0.6);
  shape(ctx, left, scene.top - size, size * 1.2, [[-1, -0.6], [1, -0.6], [0, 1]]);
}

// A cross along the top edge for each reading that is not finite.
function drawFaults(ctx, stroke, scene) {
  const size = 3 * scene.ratio, top = scene.top + 2 * size;
  let before = -Infinity;
  [ctx.strokeStyle, ctx.lineWidth, ctx.globalAlpha] = [stroke.colour, 1.5 * scene.ratio, 1];
  ctx.beginPath();
  for (const left of stroke.faults.map(scene.toX)) {
    if (Math.abs(left - before) < 3 * size) continue;
    for (const slope of [size, -size]) {
      ctx.moveTo(left - size, top - slope);
      ctx.lineTo(left + size, top + slope);
    }
    before = left;
  }
  ctx.stroke();
}

export function drawScene(ctx, scene, strokes, marks) {
  const bleed = 5 * scene.ratio;
  ctx.save();
  ctx.beginPath();
  ctx.rect(scene.left - bleed, scene.top - 2 * bleed, scene.width + 2 * bleed, scene.height + 3 * bleed);
  ctx.clip();
  [ctx.lineJoin, ctx.lineCap] = ["bevel", "round"];
  strokes.forEach((stroke) => drawStroke(ctx, stroke, scene));
  strokes.forEach((stroke) => drawFaults(ctx, stroke, scene));
  marks.forEach((mark) => drawMark(ctx, mark, scene));
  ctx.restore();
}

// The chart with its title and a legend, as a PNG's address.
export function picture(canvas, title, strokes, colours) {
  const ratio = devicePixelRatio, entries = [...new Map(strokes.map((stroke) => [stroke.name, stroke.colour]))].slice(0, 24);
  const [row, margin] = [18 * ratio, 12 * ratio], sheet = document.createElement("canvas"), ctx = sheet.getContext("2d");
  Object.assign(sheet, { width: canvas.width + margin, height: canvas.height + (3 + Math.ceil(entries.length / 2)) * row });
  ctx.fillStyle = colours.surface;
  ctx.fillRect(0, 0, sheet.width, sheet.height);
  ctx.drawImage(canvas, 0, 2 * row);
  [ctx.fillStyle, ctx.font] = [colours.text, `600 ${13 * ratio}px ${colours.font}`];
  ctx.fillText(title, margin, 1.3 * row, sheet.width - 2 * margin);
  ctx.font = `${11 * ratio}px ${colours.font}`;
  entries.forEach(([name, colour], index) => {
    const [left, top] = [margin + ((index % 2) * canvas.width) / 2, canvas.height + (2.8 + (index >> 1)) * row];
    ctx.fillStyle = colour;
    ctx.fillRect(left, top - 5 * ratio, margin, 3 * ratio);
    ctx.fillStyle = colours.text;
    ctx.fillText(name, left + 1.5 * margin, top, canvas.width / 2 - 2.5 * margin);
  });
  return sheet.toDataURL("image/png");
}
