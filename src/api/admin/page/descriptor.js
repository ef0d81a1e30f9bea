// Reads and writes descriptors: in the lookup field, in links, and in commands for a shell.

import { element, visible } from "./draw.js";

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
// A comma ends a plain value only where another entry or a space follows it.
const ENTRY = String.raw`[\s,]*(${QUOTED}|[^\s=",]+)=(${QUOTED}|\S*?)(?=,?\s|,[^\s=,]+=|$)`;

/** @type {(text: string) => string} */
const quote = (text) => (/^[^\s",=]+$/.test(text) && visible(text) === text ? text : visible(JSON.stringify(text)));
/** @type {(text: string) => string} */
const unquote = (text) => (text.startsWith('"') ? JSON.parse(text) : text);

/**
 * Text without `=` is a tenant. Throws an error whose message says what to write.
 * @param {string} text
 * @param {string} tenantKey
 * @returns {[string, string][]}
 */
export function parseDescriptor(text, tenantKey) {
  if (!text.includes("=")) return [[tenantKey, text]];
  const found = [...text.matchAll(new RegExp(ENTRY, "gy"))];
  const open = found.find(([, , value]) => value === "");
  if (open) throw new Error(`Fill in the value of ${open[1]}, or write "" for an empty one.`);
  const help = "Write entries as key=value, and put a value with spaces in double quotes.";
  if (found.map(([whole]) => whole).join("") !== text) throw new Error(help);
  try {
    return found.map(([, key = "", value = ""]) => [unquote(key), unquote(value)]);
  } catch {
    throw new Error(help);
  }
}

/**
 * The address of a domain's page, or of a lookup in it.
 * @param {string} domain
 * @param {Record<string, string>} [more]
 */
export const address = (domain, more) => `#${new URLSearchParams({ domain, ...more })}`;

/**
 * @param {string} domain
 * @param {Entry[]} entries
 * @param {...import("./draw.js").Child} children
 */
export function lookupLink(domain, entries, ...children) {
  const lookup = entries.map(([key, value]) => `${quote(key)}=${value === null ? "" : quote(value)}`).join(" ");
  const link = element("a", "", ...children);
  link.setAttribute("href", address(domain, { lookup }));
  return link;
}

/**
 * Isolates each entry, so that a right-to-left value does not move its neighbours.
 * @param {Entry[]} entries
 */
export function descriptorText(entries) {
  const parts = entries.flatMap(([key, value]) => [
    " ",
    element("bdi", "", key),
    "=",
    element("bdi", "", value ?? "…"),
  ]);
  return element("code", "", ...parts.slice(1));
}

/**
 * A command that can be pasted into bash or zsh, whatever its words hold.
 * @param {string} domain
 * @param {string[]} words
 */
export function command(domain, words) {
  /** @type {(word: string) => string} */
  const forShell = (word) => {
    if (/^[\w/.][\w@%+=:,./-]*$|^--\w+$/.test(word)) return word;
    if (visible(word) === word) return `'${word.replaceAll("'", String.raw`'\''`)}'`;
    return `$'${visible(word.replace(/['\\]/g, "\\$&"))}'`;
  };
  return element("code", "command", ["tidegate", ...words, "--domain", domain].map(forShell).join(" "));
}
