// What the user has unfolded and selected in a reply, for when its node is built again.

const TEXTS = [".reasoning > .markdown", ":scope > .markdown"];

/** Two renderings of a text differ in their white space, so a place is the count of other characters before it. */
function placeIn(box, node, offset) {
  const range = new Range();
  range.setStart(box, 0);
  range.setEnd(node, offset);
  const after = node.data?.slice(offset) ?? node.childNodes[offset]?.textContent ?? "";
  const before = String(range);
  return { count: before.replace(/\s/g, "").length, leads: /^\S/.test(after) && !/\S$/.test(before) };
}

/** A point that `leads` is just before a word, and any other is just after a character. */
function pointAt(box, { count, leads }) {
  const walker = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  let left = count + leads;
  while (left && walker.nextNode()) {
    for (const { index } of walker.currentNode.data.matchAll(/\S/g)) {
      if (!--left) return [walker.currentNode, index + !leads];
    }
  }
  return [box, left && box.childNodes.length];
}

/** Returns a function that gives another node the state that `old` has now. */
export function noteReading(old) {
  const selection = getSelection();
  const isUnfolded = Boolean(old.querySelector(".reasoning[open]"));
  const isSelected = !selection.isCollapsed && selection.containsNode(old, true);
  const ends = (isSelected ? ["anchor", "focus"] : []).map((end) => {
    const point = [selection[`${end}Node`], selection[`${end}Offset`]];
    const text = TEXTS.find((each) => old.querySelector(each)?.contains(point[0]));
    const place = text && placeIn(old.querySelector(text), ...point);
    return (fresh) => {
      const box = text && fresh.querySelector(text);
      return box ? pointAt(box, place) : old.contains(point[0]) ? [fresh, point[1] && fresh.childNodes.length] : point;
    };
  });
  return (fresh) => {
    fresh.querySelector(".reasoning")?.toggleAttribute("open", isUnfolded);
    if (isSelected) selection.setBaseAndExtent(...ends.flatMap((end) => end(fresh)));
  };
}
