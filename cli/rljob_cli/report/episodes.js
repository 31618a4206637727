// The episode browser: a list of groups with filters, and the episodes of the selected group side by side.
// A "group" here is the summary that episodes.py writes. Its episodes are at index `place` in the pack `pack`.

const GROUPS_PER_PAGE = 40;
const GROUP_FILTERS = {
  "all groups": () => true,
  "rewards differ": (group) => group.varied,
  "rewards are equal": (group) => !group.varied && group.reward != null,
  "with faults": (group) => group.faults > 0,
};
// Groups without a reward come last. For two of them the difference is NaN, which `|| 0` turns into a tie.
const GROUP_ORDERS = {
  "newest first": (a, b) => b.step - a.step,
  "oldest first": (a, b) => a.step - b.step,
  "lowest reward": (a, b) => (a.reward ?? Infinity) - (b.reward ?? Infinity) || 0,
  "highest reward": (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0,
};

// Decompresses a pack that is embedded in the page, and returns the episodes of each of its groups.
async function loadPack(packNumber) {
  const binary = atob(document.getElementById(`pack-${packNumber}`).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Returns a chat message's texts and image parts in order, followed by its other fields, such as tool calls, as JSON.
function messagePieces(message) {
  const { role, content, ...otherFields } = message;
  const pieces = [content ?? ""].flat().map((part) => (part.type === "image" ? part : String(part.text ?? part)));
  if (Object.keys(otherFields).length) pieces.push(`\n${JSON.stringify(otherFields)}`);
  return pieces;
}

const describeImage = (part) => `[image, ${part.width} x ${part.height}: ${part.file}]`;
const messageText = (message) =>
  messagePieces(message).map((piece) => (typeof piece === "string" ? piece : describeImage(piece))).join("");

// The data URLs that images.py has embedded, by the image's path in its run folder. page.js fills this in.
const imageUrls = new Map();

// Renders a message's text or image. An image that is not embedded is only named.
function pieceView(piece) {
  if (typeof piece === "string") return escapeInvisible(piece);
  const description = escapeInvisible(describeImage(piece));
  const url = imageUrls.get(piece.file);
  return url ? html("img", { src: url, alt: description, title: description }) : html("small", {}, description);
}

// Returns the indexes of the messages that the model sampled. They are the last of the assistant's messages,
// and any before them are examples in the prompt.
function replyIndexes(episode) {
  const indexes = episode.messages.flatMap((message, index) => (message.role === "assistant" ? [index] : []));
  return indexes.slice(Math.max(indexes.length - episode.turns, 0));
}

// Returns the number of messages before the first reply that are the same in all of the episodes.
function sharedPromptLength(episodes) {
  const promptLengths = episodes.map((episode) => replyIndexes(episode)[0] ?? episode.messages.length);
  const maxLength = promptLengths.reduce((min, length) => Math.min(min, length), Infinity);
  const isShared = (index) =>
    episodes.every((episode) => messageText(episode.messages[index]) === messageText(episodes[0].messages[index]));
  let length = 0;
  while (length < maxLength && isShared(length)) length++;
  return length;
}

// An episode of an environment without rewards has no reward either.
function isFault(episode) {
  return episode.reward == null && !episode.withoutReward;
}

// Renders one message. If its index is in `replies`, the part that the model sampled is highlighted.
function messageView(episode, index, replies) {
  const message = episode.messages[index];
  const text = messageText(message);
  const turn = replies.indexOf(index);
  const prefilled = [...text].slice(0, episode.prefilled?.[turn] ?? 0).join("");
  const isTrained = episode.split === "train" && !isFault(episode);
  const turnReward = episode.turnRewards?.[turn];
  const sampled = html("mark", { class: isTrained ? "trained" : "untrained" }, escapeInvisible(text.slice(prefilled.length)));
  return html("div", { class: "message" },
    html("small", {}, message.role, turnReward == null ? null : ` · reward ${formatNumber(turnReward)}`),
    html("pre", {}, turn < 0 ? messagePieces(message).map(pieceView) : [escapeInvisible(prefilled), sampled]));
}

// Returns the CSS class that shows how an episode's reward compares with the mean of its group.
function rewardClass(episode, meanReward) {
  const reward = episode.reward;
  if (reward == null) return isFault(episode) ? "fault" : "";
  if (reward > meanReward + 1e-9) return "above";
  if (reward < meanReward - 1e-9) return "below";
  return "";
}

// Renders one episode's column, without the first `promptLength` messages, which its group shares.
function episodeView(episode, promptLength, meanReward) {
  const rewardParts = Object.entries(episode.rewards).map(([name, value]) => `${name} ${formatNumber(value)}`);
  const replies = replyIndexes(episode);
  const length = episode.messages.length ? `${formatCount(episode.tokens)} tokens` : `${formatCount(episode.turns)} turns`;
  return html("article", { class: rewardClass(episode, meanReward) },
    html("header", {},
      html("b", {}, isFault(episode) ? "fault" : episode.withoutReward ? "no reward" : formatNumber(episode.reward)),
      html("small", {}, `${episode.stopReason} · ${length}`)),
    rewardParts.length > 0 && html("small", {}, rewardParts.join(" · ")),
    episode.suspect != null && html("pre", { class: "error" }, escapeInvisible(episode.suspect)),
    episode.error != null && html("pre", { class: "error" }, escapeInvisible(episode.error)),
    episode.messages.slice(promptLength).map((_, offset) => messageView(episode, promptLength + offset, replies)));
}

// Renders a group: its title, the prompt that its episodes share, the reference answer, and the episodes.
function groupView(group, episodes) {
  const [first] = episodes;
  const promptLength = sharedPromptLength(episodes);
  const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward != null);
  const meanReward = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  const stepLabel = group.split === "eval" ? "Held out after step" : "Step";
  const referenceLabel = first.rowId == null ? "Reference" : `Reference of ${escapeInvisible(first.rowId)}`;
  return [
    html("h3", {}, `${stepLabel} ${group.step} · ${group.environment} · ${escapeInvisible(group.task)}`),
    html("div", { class: "prompt" }, first.messages.slice(0, promptLength).map((_, index) => messageView(first, index, []))),
    first.reference != null && html("p", { class: "reference" }, `${referenceLabel}: ${escapeInvisible(first.reference)}`),
    html("div", { class: "members" }, episodes.map((episode) => episodeView(episode, promptLength, meanReward))),
  ].filter(Boolean);
}

// Returns the groups in which a message or an error contains the lower-case text.
// The search stops early once isCurrent() is false, which means that the filters have changed.
async function searchGroups(groups, searchText, isCurrent) {
  const containsText = (episode) =>
    [episode.error ?? "", ...episode.messages.map(messageText)].some((text) => text.toLowerCase().includes(searchText));
  const matches = [];
  for (const [packNumber, packGroups] of Map.groupBy(groups, (group) => group.pack)) {
    const pack = await loadPack(packNumber);
    if (!isCurrent()) break;
    for (const group of packGroups) {
      if (pack[group.place].some(containsText)) matches.push(group);
    }
  }
  return matches;
}

// Returns the form with the browser's filters. A drop-down that offers no choice is hidden.
function filterForm(runs, onInput) {
  const groups = runs.flatMap((run) => run.groups);
  const select = (name, options) =>
    html("select", { name, "aria-label": name, hidden: options.length < 2 ? "" : null },
      options.map((option) => html("option", {}, option)));
  const selectWithAny = (name, values) => select(name, [`any ${name}`, ...unique(values).sort()]);
  return html("form", { input: onInput, submit: (event) => event.preventDefault() },
    select("run", runs.map((run) => run.name)),
    select("split", unique(groups.map((group) => group.split)).sort().reverse()),
    selectWithAny("environment", groups.map((group) => group.environment)),
    select("kind", Object.keys(GROUP_FILTERS)),
    selectWithAny("stop reason", groups.flatMap((group) => group.ends)),
    select("order", Object.keys(GROUP_ORDERS)),
    html("input", { name: "step", type: "number", min: 0, placeholder: "step", "aria-label": "step" }),
    html("input", { name: "text", type: "search", placeholder: "text in an episode", "aria-label": "text" }));
}

// Checks a group against every field of the filter form except the text, which needs the group's pack.
function matchesFilters(group, fields) {
  const allowsOneOf = (name, values) => fields[name].selectedIndex === 0 || values.includes(fields[name].value);
  return group.split === fields.split.value &&
    GROUP_FILTERS[fields.kind.value](group) &&
    allowsOneOf("environment", [group.environment]) &&
    allowsOneOf("stop reason", group.ends) &&
    (fields.step.value === "" || group.step === Number(fields.step.value));
}

function episodeBrowser(runs) {
  if (!runs.some((run) => run.groups.length)) return html("p", {}, "There are no episodes yet.");
  const form = filterForm(runs, refresh);
  const statusLine = html("p", { class: "tally", role: "status" });
  const list = html("div", { class: "list" });
  const detail = html("div", { class: "detail" });
  // Packs load asynchronously. These counters identify the latest request, so that an outdated result is discarded.
  let latestQuery = 0;
  let latestSelection = 0;

  async function selectGroup(group, button) {
    const selection = ++latestSelection;
    list.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.setAttribute("aria-current", "true");
    const pack = await loadPack(group.pack);
    if (selection === latestSelection) detail.replaceChildren(...groupView(group, pack[group.place]));
  }

  const groupButton = (group) =>
    html("button", { click: (event) => selectGroup(group, event.currentTarget) },
      html("span", {},
        html("b", {}, `step ${group.step}`), " ", html("small", {}, `${group.environment} · ${escapeInvisible(group.task)}`)),
      html("span", { class: group.faults ? "error" : null }, formatNumber(group.reward)));

  function appendPage(groups, start) {
    const end = start + GROUPS_PER_PAGE;
    list.querySelector(".more")?.remove();
    list.append(...groups.slice(start, end).map(groupButton));
    if (end < groups.length) list.append(html("button", { class: "more", click: () => appendPage(groups, end) }, "More"));
  }

  async function refresh() {
    const query = ++latestQuery;
    const fields = form.elements;
    const run = runs[fields.run.selectedIndex];
    let groups = run.groups.filter((group) => matchesFilters(group, fields));
    if (fields.text.value) {
      statusLine.textContent = "Searching…";
      groups = await searchGroups(groups, fields.text.value.toLowerCase(), () => query === latestQuery);
    }
    if (query !== latestQuery) return;
    const omittedNote = run.filesLeftOut
      ? ` To keep this page small, ${formatCount(run.filesLeftOut)} of the run's episode files are left out.`
      : "";
    statusLine.textContent = `Groups: ${formatCount(groups.length)}.${omittedNote}`;
    latestSelection++;
    list.replaceChildren();
    detail.replaceChildren();
    appendPage(groups.sort(GROUP_ORDERS[fields.order.value]), 0);
    list.firstChild?.click();
  }

  refresh();
  const legend = html("p", { class: "key" },
    html("mark", { class: "trained" }, "Sampled, and given to the trainer"), " ",
    html("mark", { class: "untrained" }, "Sampled, but held out or a fault"));
  return html("div", {},
    form,
    html("div", { class: "between" }, statusLine, legend),
    html("div", { class: "browser" }, list, detail));
}
