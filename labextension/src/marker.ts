/** Finds, adds and removes the line that makes a cell portable. nbsafe/analysis/marker.py has the same rule. */

import type { ICellModel } from '@jupyterlab/cells';

export const MAGIC = '%%portable';

const AS_MAGIC = /^%%portable(?:\s+([^#]*)(?:#.*)?)?$/;
const AS_COMMENT = /^#\s*nbsafe:\s*portable(?:\s+(--setup))?$/;

export interface Marker {
  setup: boolean;
  /** Offsets of the whole line, with its line break. */
  start: number;
  end: number;
}

export function markerOf(cell: ICellModel): Marker | null {
  if (cell.type !== 'code') {
    return null;
  }
  for (const { line, start, end } of header(cell.sharedModel.getSource())) {
    const match = AS_MAGIC.exec(line) ?? AS_COMMENT.exec(line);
    if (match) {
      return { setup: match[1]?.trim() === '--setup', start, end };
    }
  }
  return null;
}

/** Returns whether the cell changed. */
export function addMarker(cell: ICellModel, marker: string): boolean {
  if (markerOf(cell)) {
    return false;
  }
  const source = cell.sharedModel.getSource();
  // IPython does not see a cell magic that has a comment above it.
  const magics = marker === MAGIC ? [] : [...header(source)].filter(({ line }) => line.startsWith('%%'));
  const at = magics.pop()?.end ?? 0;
  edit(cell, at, at, at === 0 || source[at - 1] === '\n' ? `${marker}\n` : `\n${marker}`);
  return true;
}

export function removeMarker(cell: ICellModel): void {
  for (let marker = markerOf(cell); marker; marker = markerOf(cell)) {
    edit(cell, marker.start, marker.end, '');
  }
}

export function isEditable(cell: ICellModel): boolean {
  return cell.getMetadata('editable') !== false;
}

/** The blank lines, comments and cell magics above the first line of code. */
function* header(source: string): Generator<{ line: string; start: number; end: number }> {
  for (const match of source.matchAll(/[^\n]*\n|[^\n]+/g)) {
    const line = match[0].trim();
    if (line && !line.startsWith('#') && !line.startsWith('%%')) {
      return;
    }
    yield { line, start: match.index, end: match.index + match[0].length };
  }
}

/** Makes the change an undo step of its own, apart from any typing around it. */
function edit(cell: ICellModel, start: number, end: number, text: string): void {
  const { undoManager } = cell.sharedModel as { undoManager?: { stopCapturing(): void } | null };
  undoManager?.stopCapturing();
  cell.sharedModel.updateSource(start, end, text);
  undoManager?.stopCapturing();
}
