// Builds elements and charts, and formats numbers. Text enters the page only as text nodes and attributes.

/** @typedef {Node | string} Child */

/**
 * @param {string} tag
 * @param {string} className
 * @param {...Child} children
 */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {...Child} children
 */
function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/**
 * @param {[label: string, className?: string][]} columns
 * @param {Child[][]} rows
 */
export function table(columns, rows) {
  const head = columns.map(([label, className = ""]) => element("th", className, label));
  const body = rows.map((cells) => {
    const row = columns.map(([label, className = ""], index) => {
      const cell = element("td", className, cells[index] ?? "");
      cell.dataset["label"] = label;
      return cell;
    });
    return element("tr", "", ...row);
  });
  return element("table", "", element("thead", "", element("tr", "", ...head)), element("tbody", "", ...body));
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
export function formatCount(value) {
  return compact.format(value > 0 && value < 10 ? Math.max(0.1, Math.round(value * 10) / 10) : value);
}

/** @param {number} seconds */
export function formatAge(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

/**
 * Draws a line chart whose scale starts at zero. A series that is all zeros is left out.
 * @param {[className: string, values: number[]][]} lines
 * @param {string} label
 */
export function plot(lines, label) {
  const peak = Math.max(...lines.flatMap(([, values]) => values));
  const drawn = lines
    .filter(([, values]) => values.some((value) => value > 0))
    .map(([className, values]) => {
      const points = values.map((value, index) => `${index / (values.length - 1)},${1 - value / peak}`).join(" ");
      const area = svgElement("polygon", { points: `0,1 ${points} 1,1` });
      return svgElement("g", { class: className }, area, svgElement("polyline", { points }));
    });
  const attributes = { class: "plot", viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img" };
  return svgElement("svg", attributes, svgElement("title", {}, label), ...drawn);
}

/**
 * Draws a stacked horizontal bar, in which `whole` is the full width.
 * @param {[className: string, value: number][]} parts
 * @param {number} whole
 */
export function bar(parts, whole) {
  let start = 0;
  const drawn = parts.map(([className, value]) => {
    const width = (100 * value) / whole;
    const part = svgElement("rect", { class: className, x: `${start}%`, width: `${width}%`, height: "100%" });
    start += width;
    return part;
  });
  return svgElement("svg", { "aria-hidden": "true" }, ...drawn);
}
