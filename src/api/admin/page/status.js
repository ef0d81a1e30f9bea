// Shows the deployment's health: its problems, replicas, store and latest outage.

import { command } from "./descriptor.js";
import { badge, banner, element, formatAge, formatCount, formatTime, heading, note } from "./draw.js";
import { shortened, table, withDetail } from "./draw.js";

/**
 * @param {StatusReport} status
 * @param {DomainStatus | undefined} domain
 */
export function healthBadge(status, domain) {
  const count = status.problems.length + status.other_problems.length;
  if (count) return badge("shadow", count === 1 ? "1 problem" : `${count} problems`);
  const isEnforcing = domain?.replicas.every((replica) => replica.mode === "enforce");
  return isEnforcing ? badge("good", "healthy") : badge("shadow", "not enforcing");
}

/**
 * @param {Context} context
 * @param {StatusReport} status
 * @param {DomainStatus} domain
 */
export function statusViews(context, status, domain) {
  const problems = [...status.problems, ...status.other_problems].map((problem) => banner("shadow", problem));
  const errors = Object.entries(status.reload_errors).map(([error, replicas]) => {
    const lines = error.split("\n").map((line) => element("div", "", line || " "));
    return banner(
      "refused",
      `The last good rules still apply on ${replicas.join(", ")}.`,
      element("pre", "", ...lines),
    );
  });
  return {
    problems: [...modeBanner(domain), ...shortened(context, "problems", problems, (shown) => shown), ...errors],
    replicas: shortened(context, "replicas", replicaRows(domain, status.replica), (rows) => [
      table([["Replica"], ["Rules"], ["Mode"], ["State"]], rows),
    ]),
    store: store(context, status),
    outages: outages(context, status.outages),
  };
}

/** @param {DomainStatus} domain */
function modeBanner(domain) {
  if (domain.switch !== "clear") {
    const clear = command(domain.name, ["mode", "clear"]);
    return [banner("shadow", `Nothing is enforced in ${domain.name}. To follow its rule files again, run `, clear)];
  }
  const lax = domain.replicas.filter((replica) => replica.mode !== "enforce");
  if (!lax[0]) return [];
  const where = lax.length < domain.replicas.length ? ` on ${lax.length} of ${domain.replicas.length} replicas` : "";
  const cause = lax[0].mode === "off" ? "its rule file has mode: off" : "mode: shadow or SHADOW_MODE is set";
  return [banner("shadow", `Nothing is enforced in ${domain.name}${where}: ${cause}.`)];
}

/**
 * Those that need attention come first.
 * @param {DomainStatus} domain
 * @param {string} own
 */
function replicaRows(domain, own) {
  /** @type {(replica: ReplicaHealth) => HTMLElement} */
  const name = ({ id, uptime_seconds: uptime }) =>
    withDetail(element("code", "", id), `up ${formatAge(uptime)}${id === own ? " · this one" : ""}`);
  const byFaults = domain.replicas.toSorted((a, b) => faults(b).length - faults(a).length);
  return [
    ...domain.missing.map((replica) => {
      const silence = `no heartbeat for ${formatAge(Math.round(replica.heartbeat_age_ms / 1000))}`;
      return [withDetail(element("code", "", replica.id), silence), "", "", badge("refused", "missing")];
    }),
    ...domain.lacking.map((replica) => [name(replica), "not loaded", "", badge("shadow", "lagging")]),
    ...byFaults.map((replica) => [
      name(replica),
      withDetail(`version ${replica.version}`, replica.digest.slice(0, 8)),
      element("span", replica.mode === "enforce" ? "" : "shadow", replica.mode),
      element("div", "badges", ...(faults(replica).length ? faults(replica) : [badge("good", "current")])),
    ]),
  ];
}

/** @param {Replica} replica */
function faults(replica) {
  return [
    replica.reload_error ? [badge("refused", "reload failed")] : [],
    replica.open_breakers ? [badge("refused", "Redis failing")] : [],
    replica.degraded.length ? [badge("refused", "degraded")] : [],
    replica.rules_differ ? [badge("shadow", "rules differ")] : [],
    replica.lagging ? [badge("shadow", "lagging")] : [],
  ].flat();
}

/** @param {RedisNode} node */
function nodeState(node) {
  if (node.breaker_open) return badge("refused", "failing");
  return node.evicting_policy ? badge("shadow", "may evict") : badge("good", "up");
}

/**
 * @param {Context} context
 * @param {StatusReport} status
 */
function store(context, status) {
  if (!status.redis) return [note("Buckets are in this process's memory, and no other replica shares them.")];
  const nodes = [
    ...status.redis.map((node) => ({ ...node, role: "Redis" })),
    ...(status.global_redis ?? []).map((node) => ({ ...node, role: "global Redis" })),
  ];
  const rows = nodes
    .sort((a, b) => Number(b.breaker_open) - Number(a.breaker_open))
    .map((node) => [
      withDetail(element("code", "", node.address), (node.breaker_open && node.last_error) || node.role),
      formatCount(node.decisions),
      node.scripts ? (node.decisions / node.scripts).toFixed(1) : "–",
      formatCount(node.queued),
      nodeState(node),
    ]);
  return shortened(context, "store", rows, (shown) => [
    table([["Node"], ["Decisions", "number"], ["Per script", "number"], ["Queued", "number"], ["State"]], shown),
  ]);
}

/**
 * @param {Context} context
 * @param {Record<string, Outage>} byReplica
 */
function outages(context, byReplica) {
  const rows = Object.entries(byReplica).map(([replica, outage]) => {
    const lasted =
      outage.duration_ms < 1000 ? `${outage.duration_ms} ms` : formatAge(Math.round(outage.duration_ms / 1000));
    const ago = formatAge(Math.round(outage.since_last_failure_ms / 1000));
    const dropped = Object.entries(outage.dropped_tokens).map(([cause, tokens]) => `${formatCount(tokens)} ${cause}`);
    return [
      element("code", "", replica),
      withDetail(formatTime(outage.started_at * 1000), `lasted ${lasted}, last failure ${ago} ago`),
      ...[outage.admitted_calls, outage.refused_calls, outage.settled_tokens, outage.delivered_tokens].map(formatCount),
      dropped.join(", ") || "0",
      ...[outage.unknown_tokens, outage.owed_entries].map(formatCount),
    ];
  });
  const numbers = [
    "Calls admitted",
    "Calls refused",
    "Tokens settled",
    "Delivered",
    "Dropped",
    "Unknown",
    "Buckets owed",
  ];
  /** @type {import("./draw.js").Column[]} */
  const columns = numbers.map((label) => [label, "number"]);
  const tables = shortened(context, "outages", rows, (shown) => [table([["Replica"], ["Began"], ...columns], shown)]);
  return rows.length
    ? [heading("Latest outage", "what failure policies answered, and what Redis got later"), ...tables]
    : [];
}
