// What the page remembers. Each tab keeps its own values, and a new tab starts from the latest.

export function remember(key, value, { inThisTab = false } = {}) {
  try {
    for (const store of inThisTab ? [sessionStorage] : [sessionStorage, localStorage]) store.setItem(`mlx-run.${key}`, JSON.stringify(value));
  } catch {
    // Storage is full or turned off, and the page works without it.
  }
}

export function recall(key, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(`mlx-run.${key}`) ?? localStorage.getItem(`mlx-run.${key}`)) ?? fallback;
  } catch {
    return fallback;
  }
}
