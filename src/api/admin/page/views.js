// Turns the admin API's reports into sections of the page.

import { bar, element, formatAge, formatCount, plot, table } from "./draw.js";

/**
 * @typedef {import("./draw.js").Child} Child
 * @typedef {{requests: number, refused: number, shadow_refused: number}} RequestCounts
 * @typedef {RequestCounts & {key: string, rule: string, descriptor: string}} Bucket
 * @typedef {[requests: number, refused: number, shadowRefused: number]} Step
 * @typedef {RequestCounts & {id: string, limit: string, origin: string, stage: string, steps: Step[],
 *   would_refuse: Bucket[]}} Rule
 * @typedef {{domain: string, step_seconds: number, hottest: Bucket[], most_refused: Bucket[], rules: Rule[],
 *   replicas: {reached: string[], silent: string[], store_error: ?string}}} Top
 * @typedef {{id: string, uptime_seconds: number, version: number, digest: string, mode: string, lagging: boolean,
 *   rules_differ: boolean, open_breakers: number, reload_error: ?string, degraded: {kind: string}[]}} Replica
 * @typedef {{address: string, breaker_open: boolean, last_error: ?string, scripts: number, decisions: number,
 *   queued: number, evicting_policy: boolean}} RedisNode
 * @typedef {{name: string, replicas: Replica[]}} Domain
 * @typedef {{replica: string, problems: string[], loaded: string[], domains: Domain[], redis: ?RedisNode[],
 *   global_redis: ?RedisNode[], reload_error: ?string}} Status
 */

const MAX_RULES = 100;
/** A current rate is the mean of this many of the latest steps. */
const RECENT_STEPS = 3;

/** @type {(tone: string, text: string) => HTMLElement} */
export const badge = (tone, text) => element("span", `badge ${tone}`, text);
/** @type {(tone: string, ...children: Child[]) => HTMLElement} */
export const banner = (tone, ...children) => element("div", `banner ${tone}`, ...children);
/** @type {(text: string) => HTMLElement} */
const note = (text) => element("p", "note", text);
/** @type {(name: string, detail: string) => HTMLElement} */
const nameWithDetail = (name, detail) => element("div", "", element("code", "", name), element("small", "", detail));

/**
 * @param {Status} status
 * @param {Domain} domain
 */
export function statusViews(status, domain) {
  const count = status.problems.length;
  const problems = status.problems.map((problem) => banner("shadow", problem));
  const reloadError = status.reload_error ?? domain.replicas.find((replica) => replica.reload_error)?.reload_error;
  if (reloadError) {
    problems.push(banner("refused", "The last good rules still apply.", element("pre", "", reloadError)));
  }
  return {
    health: [count ? badge("shadow", count === 1 ? "1 problem" : `${count} problems`) : badge("good", "healthy")],
    problems,
    replicas: [replicas(domain.replicas, status.replica)],
    store: [store(status)],
  };
}

/** @param {Top} top */
export function trafficViews(top) {
  const shadow = top.rules
    .filter((rule) => rule.would_refuse.length)
    .flatMap((rule) => [
      element("h3", "", element("code", "", rule.id), ` · ${formatCount(rule.shadow_refused)} in all`),
      ranking(rule.would_refuse, (bucket) => [["shadow", bucket.shadow_refused]], false),
    ]);
  const hottest = ranking(top.hottest, (bucket) => [["requests", bucket.requests]], true);
  const refused = ranking(
    top.most_refused,
    (bucket) => [
      ["refused", bucket.refused],
      ["shadow", bucket.shadow_refused],
    ],
    true,
  );
  return {
    summary: summary(top),
    rules: rules(top),
    hottest: [top.hottest.length ? hottest : note("No request has reached a bucket.")],
    refused: [top.most_refused.length ? refused : note("Nobody has been refused.")],
    shadow: shadow.length ? shadow : [note("Nothing in shadow would have refused anybody.")],
  };
}

/**
 * @param {Top} top
 * @param {Rule} rule
 * @param {0 | 1 | 2} column
 */
function rate(top, rule, column) {
  const recent = rule.steps.slice(-RECENT_STEPS).reduce((sum, step) => sum + step[column], 0);
  return recent / (RECENT_STEPS * top.step_seconds);
}

/** @param {Top} top */
function summary(top) {
  /** @type {(label: string, tone: string, value: string) => HTMLElement} */
  const tile = (label, tone, value) =>
    element("div", "card", element("small", "", label), element("strong", tone, value));
  /** @type {(label: string, tone: string, column: 0 | 1 | 2) => HTMLElement} */
  const total = (label, tone, column) => {
    const sum = top.rules.reduce((sum, rule) => sum + rate(top, rule, column), 0);
    return tile(label, sum ? tone : "faint", `${formatCount(sum)}/s`);
  };
  const { reached, silent, store_error: storeError } = top.replicas;
  const reporting = storeError ? "this one" : `${reached.length} of ${reached.length + silent.length}`;
  return [
    total("Bucket checks", "", 0),
    total("Refused", "refused", 1),
    total("Shadow refused", "shadow", 2),
    tile("Replicas reporting", storeError || silent.length ? "shadow" : "", reporting),
  ];
}

/** @param {Top} top */
function rules(top) {
  const busiest = new Set([...top.rules].sort((a, b) => b.requests - a.requests).slice(0, MAX_RULES));
  const rows = top.rules
    .filter((rule) => busiest.has(rule))
    .map((rule) => {
      /** @type {(column: 0 | 1 | 2) => number[]} */
      const line = (column) => rule.steps.map((step) => step[column]);
      /** @type {(tone: string, column: 0 | 1 | 2) => HTMLElement} */
      const current = (tone, column) => {
        const value = rate(top, rule, column);
        return element("span", value ? tone : "faint", formatCount(value));
      };
      const peak = `Peak: ${formatCount(Math.max(0, ...line(0)) / top.step_seconds)} requests a second`;
      /** @type {[string, number[]][]} */
      const lines = [
        ["requests", line(0)],
        ["shadow", line(2)],
        ["refused", line(1)],
      ];
      const name = nameWithDetail(rule.id, [rule.limit, rule.origin.split("/").pop()].filter(Boolean).join(" · "));
      name.title = rule.origin;
      return [
        name,
        rule.stage ? badge(rule.stage === "enforced" ? "requests" : "shadow", rule.stage) : "",
        current("", 0),
        current("refused", 1),
        current("shadow", 2),
        rule.steps.length ? plot(lines, peak) : element("small", "", "idle"),
      ];
    });
  /** @type {[string, string?][]} */
  const columns = [
    ["Rule"],
    ["Stage"],
    ["Requests/s", "number"],
    ["Refused/s", "number"],
    ["Shadow/s", "number"],
    ["Last minute", "trend"],
  ];
  const hidden = top.rules.length - rows.length;
  return [table(columns, rows), ...(hidden ? [note(`${hidden} quieter rules are not shown.`)] : [])];
}

/**
 * @param {Bucket[]} buckets
 * @param {(bucket: Bucket) => [tone: string, value: number][]} parts
 * @param {boolean} withRule
 */
function ranking(buckets, parts, withRule) {
  /** @type {(bucket: Bucket) => number} */
  const total = (bucket) => parts(bucket).reduce((sum, [, value]) => sum + value, 0);
  const most = Math.max(...buckets.map(total));
  const items = buckets.map((bucket) => {
    const name = nameWithDetail(bucket.descriptor, withRule ? bucket.rule : "");
    const count = element("span", "number", formatCount(total(bucket)));
    const item = element("li", "", name, count, bar(parts(bucket), most));
    item.title = bucket.key;
    return item;
  });
  return element("ol", "", ...items);
}

/**
 * @param {Replica[]} all
 * @param {string} own
 */
function replicas(all, own) {
  const rows = all.map((replica) => [
    nameWithDetail(replica.id, `up ${formatAge(replica.uptime_seconds)}${replica.id === own ? " · this one" : ""}`),
    nameWithDetail(`version ${replica.version}`, replica.digest.slice(0, 8)),
    element("span", replica.mode === "enforce" ? "" : "shadow", replica.mode),
    replicaState(replica),
  ]);
  return table([["Replica"], ["Rules"], ["Mode"], ["State"]], rows);
}

/** @param {Replica} replica */
function replicaState(replica) {
  if (replica.reload_error) return badge("refused", "reload failed");
  if (replica.open_breakers) return badge("refused", "Redis failing");
  if (replica.degraded.length) return badge("refused", "degraded");
  if (replica.rules_differ) return badge("shadow", "rules differ");
  return replica.lagging ? badge("shadow", "lagging") : badge("good", "current");
}

/** @param {RedisNode} node */
function nodeState(node) {
  if (node.breaker_open) return badge("refused", "failing");
  return node.evicting_policy ? badge("shadow", "may evict") : badge("good", "up");
}

/** @param {Status} status */
function store(status) {
  if (!status.redis) return note("Buckets are in this process's memory, and no other replica shares them.");
  /** @type {(role: string) => (node: RedisNode) => Child[]} */
  const row = (role) => (node) => [
    nameWithDetail(node.address, node.breaker_open && node.last_error ? node.last_error : role),
    formatCount(node.decisions),
    node.scripts ? (node.decisions / node.scripts).toFixed(1) : "–",
    formatCount(node.queued),
    nodeState(node),
  ];
  const rows = [...status.redis.map(row("Redis")), ...(status.global_redis ?? []).map(row("global Redis"))];
  return table([["Node"], ["Decisions", "number"], ["Per script", "number"], ["Queued", "number"], ["State"]], rows);
}
