// Helpers that build elements and format values. A string always becomes a text node, never markup.
// page.py concatenates the scripts in this folder into one module, so they share their top-level names.

// Sets an element's attributes and appends its children. An attribute that is a function becomes an event listener.
// Attributes and children that are null, undefined or false are skipped, and nested arrays of children are flattened.
function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const html = (tag, attributes = {}, ...children) => populate(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const table = (headings, rows) =>
  html("div", { class: "wide" },
    html("table", {},
      html("thead", {}, html("tr", {}, headings.map((heading) => html("th", {}, heading)))),
      html("tbody", {}, rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))))));

const swatch = (colour) => html("span", { class: "swatch", style: `background: ${colour}` });
const paletteColour = (index) => `var(--colour-${index % 8})`;
const unique = (values) => [...new Set(values)];
const formatCount = (number) => number.toLocaleString("en");

// Formats a metric's value with about three significant digits.
function formatNumber(value) {
  if (value == null) return "–";
  const magnitude = Math.abs(value);
  if (magnitude >= 1000 && magnitude < 1e7) return formatCount(Math.round(value));
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e7)) return value.toExponential(1);
  return String(Number(value.toPrecision(3)));
}

function formatDuration(seconds) {
  if (seconds < 120) return `${formatNumber(seconds)} s`;
  if (seconds < 7200) return `${formatNumber(seconds / 60)} min`;
  return `${formatNumber(seconds / 3600)} h`;
}

// Replaces control and bidirectional characters, which could hide or reorder text, with their code points.
const escapeInvisible = (text) =>
  String(text).replace(/[^\P{Cc}\n\t]|[\u202a-\u202e\u2066-\u2069]/gu,
    (character) => `‹${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`);
