// Builds the page's sections from the data that page.py embeds for each run.
// `run.trained` and `run.heldOut` map a metric's path to its curve from training and from evaluation.

const runs = JSON.parse(document.getElementById("runs").textContent);
for (const [path, url] of runs.flatMap((run) => Object.entries(run.images))) imageUrls.set(path, url);
const hasSeveralRuns = runs.length > 1;
const hasLosses = runs.some((run) => run.spec.algorithm?.name === "sft");
const LARGE_LAYOUT = { ...DEFAULT_LAYOUT, width: 580, height: 250 };
const FULL_WIDTH_LAYOUT = { ...DEFAULT_LAYOUT, width: 1180, height: 300 };
const PHASE_LABELS = { sampleSeconds: "sampling", learnSeconds: "learning", sendSeconds: "sending weights" };
const METRIC_TITLES = {
  replyTokens: "Tokens in a reply",
  turns: "Turns",
  truncatedShare: "Share truncated",
  noSignalShare: "Share of groups with equal rewards",
  suspectTasks: "Suspect tasks",
  entropy: "Entropy",
  loss: "Loss",
  gradientNorm: "Gradient norm",
  kl: "KL from the reference",
  teacherKl: "KL from the teacher",
  clipShare: "Share clipped",
  mismatch: "Mismatch of engine and trainer",
  routingMismatch: "Share of experts that the trainer would not have chosen",
  staleness: "Staleness",
  cacheUsedShare: "Share of the KV cache used",
  prefixHitShare: "Share of prompt tokens found in the cache",
  preemptions: "Preemptions",
  roomWaitSeconds: "Seconds waited for room in the cache",
  learningRate: "Learning rate",
  valueLoss: "Value loss",
  explainedVariance: "Explained variance",
  policyChange: "KL from the rollout policy",
};
for (const [index, run] of runs.entries()) run.colour = paletteColour(index);

const section = (title, ...children) =>
  html("section", { id: title.toLowerCase().replaceAll(" ", "-") }, html("h2", {}, title), ...children);
const runLabel = (run) => html("span", { class: "name" }, hasSeveralRuns && swatch(run.colour), run.name);

// Returns [path, first captured group] for each metric of any run whose path matches the pattern.
function metricsMatching(pattern) {
  const paths = unique(runs.flatMap((run) => [...Object.keys(run.trained), ...Object.keys(run.heldOut)]));
  return paths.flatMap((path) => {
    const match = path.match(pattern);
    return match ? [[path, match[1]]] : [];
  });
}

// Returns a metric's chart lines: each run's training curve and, if requested, its held-out curve.
function metricLines(path, { withHeldOut = false } = {}) {
  return runs.flatMap((run) => [
    { label: hasSeveralRuns ? run.name : "training", colour: run.colour, points: run.trained[path] },
    {
      label: hasSeveralRuns ? `${run.name}, held out` : "held out",
      colour: hasSeveralRuns ? run.colour : paletteColour(1),
      points: withHeldOut ? run.heldOut[path] : null,
      heldOut: true,
    },
  ]);
}

function formatHeldOut({ reward, loss, faulted, lost = 0 }) {
  if (reward == null) return `loss ${formatNumber(loss)}`;
  const unscored = faulted || lost ? ` (${formatCount(faulted)} faulted, ${formatCount(lost)} lost)` : "";
  return formatNumber(reward) + unscored;
}

// Formats pass@k for the smallest and the largest k, as a change from the first evaluation to the last.
function formatPassAtK(first, last) {
  const ks = Object.keys(last.passAt ?? {});
  const shownKs = ks.length ? unique([ks[0], ks.at(-1)]) : [];
  return shownKs.map((k) => {
    const initial = first.passAt?.[k] === undefined ? "" : `${formatNumber(first.passAt[k])} → `;
    return `@${k} ${initial}${formatNumber(last.passAt[k])}`;
  }).join(", ");
}

function overviewRow(run) {
  const { spec, status, totals } = run;
  const { first, last, best } = status.evaluation ?? {};
  return [
    runLabel(run),
    html("span", { class: status.phase }, status.phase ?? "–"),
    `${formatCount(status.step ?? 0)} / ${formatCount(spec.steps)}`,
    first ? `${formatHeldOut(first)} → ${formatHeldOut(last)}` : "–",
    first?.passAt || last?.passAt ? formatPassAtK(first, last) : "–",
    best ? `${formatHeldOut(best)} at ${formatCount(best.step)}` : "–",
    formatCount(totals.scored + totals.faulted),
    String(status.restarts ?? 0),
    spec.algorithm?.name ?? "–",
    spec.model?.name ?? spec.entrypoint?.command.join(" ") ?? "a network",
  ];
}

// Returns a table with a row for each run, followed by the messages of the runs' statuses and true conditions.
function overview() {
  const headings = ["Run", "Phase", "Step", hasLosses ? "Held-out" : "Held-out reward", "pass@k", "Best", "Episodes", "Restarts", "Algorithm", "Model"];
  const notes = runs.flatMap((run) => {
    const trueConditions = (run.status.conditions ?? []).filter((condition) => condition.status === "True");
    const messages = [run.status.message, ...trueConditions.map((condition) => condition.message)].filter(Boolean);
    return unique(messages).map((message) =>
      html("p", { class: "note" }, hasSeveralRuns && `${run.name}: `, escapeInvisible(message)));
  });
  return [table(headings, runs.map(overviewRow)), ...notes];
}

// Returns the paths of the pass@k metrics to chart: the first one, and the one with each run's largest k.
function chartedPassAtKPaths() {
  const largestKPaths = runs.map((run) => `pass@${Object.keys(run.status.evaluation?.last.passAt ?? {}).at(-1)}`);
  return metricsMatching(/^pass@(\d+)$/)
    .map(([path]) => path)
    .filter((path, index) => runs.some((run) => run.heldOut[path]) && (index === 0 || largestKPaths.includes(path)));
}

function rewardCharts() {
  const environments = metricsMatching(/^environments\/([^/]+)\/reward$/);
  const rewardParts = metricsMatching(/^rewards\/(.+)$/);
  const pathsAndTitles = [
    ["reward", environments.length === 1 ? `Reward in ${environments[0][1]}` : "Reward in all environments"],
  ];
  const hasOverallReward = metricsMatching(/^reward$/).length > 0;
  if (environments.length > 1 || !hasOverallReward) {
    pathsAndTitles.push(...environments.map(([path, name]) => [path, `Reward in ${name}`]));
  }
  pathsAndTitles.push(...chartedPassAtKPaths().map((path) => [path, path]));
  if (rewardParts.length > 1) pathsAndTitles.push(...rewardParts.map(([path, label]) => [path, `The part ${label}`]));
  const layout = pathsAndTitles.length > 1 ? LARGE_LAYOUT : FULL_WIDTH_LAYOUT;
  return html("div", { class: "charts large" },
    pathsAndTitles.map(([path, title]) => chart(title, metricLines(path, { withHeldOut: true }), layout)));
}

// Returns the charts of supervised runs' training and held-out loss, with each environment's if there are several.
function lossCharts() {
  const environments = metricsMatching(/^environments\/([^/]+)\/loss$/);
  const pathsAndTitles = [["loss", "Loss"]];
  if (environments.length > 1) pathsAndTitles.push(...environments.map(([path, name]) => [path, `Loss in ${name}`]));
  const layout = pathsAndTitles.length > 1 ? LARGE_LAYOUT : FULL_WIDTH_LAYOUT;
  return html("div", { class: "charts large" },
    pathsAndTitles.map(([path, title]) => chart(title, metricLines(path, { withHeldOut: true }), layout)));
}

// Returns a chart of each training metric. A metric that never changes is listed with its value instead.
function trainingCharts() {
  const pathsAndTitles = [...Object.entries(METRIC_TITLES), ...metricsMatching(/^figures\/(.+)$/)];
  const metrics = pathsAndTitles.map(([path, title]) => {
    const values = unique(runs.flatMap((run) => run.trained[path] ?? []).map(([, value]) => value));
    return { path, title, values };
  });
  const varying = metrics.filter(({ values }) => values.length > 1);
  const constant = metrics.filter(({ values }) => values.length === 1);
  const constantValues = constant.map(({ title, values }) => `${title}: ${formatNumber(values[0])}`).join(" · ");
  return [
    html("div", { class: "charts" }, varying.map(({ path, title }) => chart(title, metricLines(path)))),
    constant.length > 0 && html("p", { class: "tally" }, `In every step – ${constantValues}`),
  ];
}

// Returns a table of how each run's time divides among the phases of a step, and a chart of each phase.
function timeBreakdown() {
  const phaseColour = (index) => paletteColour(index + 2);
  const rows = runs.map((run) => {
    const phaseSeconds = Object.keys(PHASE_LABELS).map((path) => run.totals[path]);
    const totalSeconds = phaseSeconds.reduce((sum, seconds) => sum + seconds);
    const divisor = totalSeconds || 1;
    const percentages = phaseSeconds.map((seconds) => `${Math.round((100 * seconds) / divisor)}%`);
    const segments = phaseSeconds.map((seconds, index) =>
      html("span", { style: `flex: ${seconds / divisor}; background: ${phaseColour(index)}` }));
    return [runLabel(run), formatDuration(totalSeconds), ...percentages, html("div", { class: "bar" }, segments)];
  });
  const phaseHeadings = Object.values(PHASE_LABELS).map((label, index) => html("span", {}, swatch(phaseColour(index)), label));
  const charts = Object.entries(PHASE_LABELS).map(([path, label]) => chart(`Seconds ${label}`, metricLines(path)));
  return [table(["Run", "In steps", ...phaseHeadings, ""], rows), html("div", { class: "charts" }, charts)];
}

function faultSummary() {
  if (!runs.some((run) => run.totals.faulted || run.errors.length)) return [html("p", {}, "No episode was a fault.")];
  const rows = runs.flatMap((run) =>
    run.errors.map(({ environment, count, error }) =>
      [runLabel(run), environment, formatCount(count), html("pre", {}, escapeInvisible(error))]));
  return [
    html("div", { class: "charts" }, chart("Faults in a step", metricLines("faulted", { withHeldOut: true }))),
    table(["Run", "Environment", "Episodes", "Error"], rows),
  ];
}

// Returns a table of the audit's findings about a run. A finding's button shows its episode below the table.
function auditFindings(run) {
  const { listed, count, tasks } = run.findings;
  const detail = html("div", {});
  async function showEpisode(finding) {
    const [[episode]] = await loadPack(finding.pack);
    const outputs = Object.entries(episode.outputs ?? {}).map(([name, text]) =>
      html("div", { class: "message" }, html("small", {}, name), html("pre", {}, escapeInvisible(text))));
    detail.replaceChildren(...groupView(finding, [episode]), ...outputs);
    detail.scrollIntoView({ block: "nearest" });
  }
  const rows = listed.map((finding) => [
    finding.environment,
    html("pre", {}, escapeInvisible(finding.task)),
    finding.split === "eval" ? "held out" : run.spec.mode === "train" ? "set aside" : "listed",
    formatCount(finding.step),
    finding.cause,
    html("pre", {}, escapeInvisible(finding.message)),
    finding.pack == null ? "–" : html("button", { click: () => showEpisode(finding) }, "Show"),
  ]);
  const omittedNote = count > listed.length ? ` The newest ${listed.length} are shown, and suspects.jsonl has all.` : "";
  return [
    html("p", { class: "tally" },
      hasSeveralRuns && [runLabel(run), ". "], `Tasks: ${formatCount(tasks)}. Findings: ${formatCount(count)}.${omittedNote}`),
    table(["Environment", "Task", "State", "Step", "Cause", "Finding", "Episode"], rows),
    detail,
  ];
}

// Returns [path, text] for each leaf of a JSON value, with paths such as environments[0].name.
function flattenFields(node, path = "") {
  const children = node !== null && typeof node === "object" ? Object.entries(node) : [];
  if (!children.length) return [[path, typeof node === "string" ? node : JSON.stringify(node)]];
  return children.flatMap(([key, child]) => {
    if (Array.isArray(node)) return flattenFields(child, `${path}[${key}]`);
    return flattenFields(child, path ? `${path}.${key}` : key);
  });
}

// Returns a table of the spec fields in which the runs differ, and a collapsed table of the other fields.
function settingsTables() {
  const specs = runs.map((run) => new Map(flattenFields(run.spec)));
  const paths = unique(specs.flatMap((spec) => [...spec.keys()]));
  const differingPaths = paths.filter((path) => unique(specs.map((spec) => spec.get(path))).length > 1);
  const sharedPaths = paths.filter((path) => !differingPaths.includes(path));
  const valueCell = (spec, path) => html("pre", {}, escapeInvisible(spec.get(path) ?? "–"));
  const differingRows = differingPaths.map((path) => [path, ...specs.map((spec) => valueCell(spec, path))]);
  const sharedRows = sharedPaths.map((path) => [path, valueCell(specs[0], path)]);
  return [
    differingRows.length > 0 && table(["Settings that differ", ...runs.map(runLabel)], differingRows),
    html("details", {},
      html("summary", {}, hasSeveralRuns ? "Shared settings" : "All settings, including defaults"),
      table(["Field", "Value"], sharedRows)),
  ];
}

// Returns the sections with the curves that a run is judged by.
function leadingSections() {
  const isTrainedOn = (path) => runs.some((run) => run.trained[path]?.length);
  const hasRewards = isTrainedOn("reward") || runs.some((run) => run.heldOut.reward?.length);
  if (hasLosses) {
    const hasAnyReward = metricsMatching(/(^|\/)reward$/).length > 0;
    return [section("Loss", lossCharts()), ...(hasAnyReward ? [section("Reward", rewardCharts())] : [])];
  }
  if (hasRewards || !isTrainedOn("teacherKl")) return [section("Reward", rewardCharts())];
  const divergence = chart(METRIC_TITLES.teacherKl, metricLines("teacherKl"), FULL_WIDTH_LAYOUT);
  return [section("Distillation", html("div", { class: "charts large" }, divergence))];
}

const auditedRuns = runs.filter((run) => run.findings.count > 0);
document.title = hasSeveralRuns ? `${runs.length} runs` : runs[0].name;
document.querySelector("main").replaceChildren(
  html("h1", {}, document.title),
  ...overview(),
  ...leadingSections(),
  ...(auditedRuns.length ? [section("Suspect tasks", auditedRuns.map(auditFindings))] : []),
  section("Episodes", episodeBrowser(runs)),
  section("Training", trainingCharts()),
  section("Time", timeBreakdown()),
  section("Faults", faultSummary()),
  section("Settings", settingsTables()),
);
