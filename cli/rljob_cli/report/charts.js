// Line charts in SVG. A line is { label, colour, points, heldOut }, and a point is [step, value].
// A held-out line is dashed, and has a dot at each point if it has few of them.

// A chart's size and margins, in the units of its viewBox.
const DEFAULT_LAYOUT = { width: 380, height: 190, left: 50, right: 12, top: 10, bottom: 22 };

// Returns about five round values between low and high, for the labels of an axis.
function axisTicks(low, high, { integersOnly = false } = {}) {
  const roughSpacing = (high - low) / 5.5;
  const powerOfTen = 10 ** Math.floor(Math.log10(roughSpacing));
  const roundSpacing = [1, 2, 5, 10].map((factor) => factor * powerOfTen).find((candidate) => candidate >= roughSpacing);
  const spacing = Math.max(roundSpacing, integersOnly ? 1 : 0);
  const first = Math.ceil(low / spacing - 1e-9);
  const last = Math.floor(high / spacing + 1e-9);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * spacing);
}

// Returns the [low, high] of an axis that covers the values. The range is widened if all values are equal.
function axisRange(values) {
  const low = values.reduce((min, value) => Math.min(min, value), Infinity);
  const high = values.reduce((max, value) => Math.max(max, value), -Infinity);
  if (low < high) return [low, high];
  return low ? [low - Math.abs(low) / 2, high + Math.abs(high) / 2] : [0, 1];
}

const nearestPoint = (points, step) =>
  points.reduce((nearest, point) => (Math.abs(point[0] - step) < Math.abs(nearest[0] - step) ? point : nearest));

// Returns the SVG elements of one line. The functions x and y map a step and a value to coordinates.
function drawLine(line, x, y) {
  const hasDots = (line.heldOut && line.points.length < 60) || line.points.length === 1;
  const dots = hasDots ? line.points : [];
  return [
    svg("polyline", {
      class: line.heldOut ? "held-out" : null,
      style: `stroke: ${line.colour}`,
      points: line.points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" "),
    }),
    ...dots.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.6, style: `fill: ${line.colour}` })),
  ];
}

// Returns a chart, or null if no line has any points. Its legend shows the values under the pointer, or the last ones.
function chart(title, allLines, layout = DEFAULT_LAYOUT) {
  const lines = allLines.filter((line) => line.points?.length);
  if (!lines.length) return null;
  const { width, height, left, right, top, bottom } = layout;
  const points = lines.flatMap((line) => line.points);
  const [firstStep, lastStep] = axisRange([0, ...points.map(([step]) => step)]);
  const [low, high] = axisRange(points.map(([, value]) => value));
  const x = (step) => left + ((step - firstStep) / (lastStep - firstStep)) * (width - left - right);
  const y = (value) => height - bottom - 4 - ((value - low) / (high - low)) * (height - top - bottom - 4);

  const cursor = svg("line", { class: "cursor", y1: top, y2: height - bottom, visibility: "hidden" });
  const legend = html("div", { class: "legend" });
  function showValuesAt(step) {
    legend.replaceChildren(...lines.map((line) => {
      const [pointStep, value] = nearestPoint(line.points, step);
      return html("span", {},
        swatch(line.colour), line.label, " ", html("b", {}, formatNumber(value)), ` at ${formatCount(pointStep)}`);
    }));
  }
  function onPointerMove(event) {
    const bounds = event.currentTarget.getBoundingClientRect();
    const pointerX = ((event.clientX - bounds.left) / bounds.width) * width;
    const cursorX = Math.min(Math.max(pointerX, left), width - right);
    populate(cursor, { x1: cursorX, x2: cursorX, visibility: "visible" }, []);
    showValuesAt(firstStep + ((cursorX - left) / (width - left - right)) * (lastStep - firstStep));
  }
  function resetCursor() {
    cursor.setAttribute("visibility", "hidden");
    showValuesAt(lastStep);
  }
  resetCursor();

  const valueAxis = axisTicks(low, high).flatMap((value) => [
    svg("line", { class: "grid", x1: left, x2: width - right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 6, y: y(value) + 3.5, "text-anchor": "end" }, formatNumber(value)),
  ]);
  const stepAxis = axisTicks(firstStep, lastStep, { integersOnly: true }).map((step) =>
    svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, formatCount(step)));
  const plotAttributes = {
    viewBox: `0 0 ${width} ${height}`,
    role: "img",
    "aria-label": title,
    pointermove: onPointerMove,
    pointerleave: resetCursor,
  };
  return html("figure", {},
    html("figcaption", {}, title),
    svg("svg", plotAttributes, valueAxis, stepAxis, lines.flatMap((line) => drawLine(line, x, y)), cursor),
    legend);
}
