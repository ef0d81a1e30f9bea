(() => {
  // Finds the visible text with the lowest contrast, as WCAG 2 defines it. A canvas blends the translucent colors.
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminanceAfter = (color) => {
    canvas.fillStyle = color;
    canvas.fillRect(0, 0, 1, 1);
    const linear = (part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((part) => linear(part / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const lineage = (node) => (node ? [...lineage(node.parentElement), node] : []);
  const hasText = (node) => [...node.childNodes].some((child) => child instanceof Text && child.data.trim());
  const measured = [...document.querySelectorAll("body *")]
    .filter((node) => hasText(node) && node.checkVisibility())
    .map((node) => {
      const back = lineage(node).map((layer) => luminanceAfter(getComputedStyle(layer).backgroundColor)).pop();
      const front = luminanceAfter(getComputedStyle(node).color);
      return { text: node.textContent, ratio: (Math.max(back, front) + 0.05) / (Math.min(back, front) + 0.05) };
    });
  return measured.sort((a, b) => a.ratio - b.ratio)[0];
})()
