/**
 * Finds, adds and removes the line that makes a cell portable.
 *
 * The kernel's `find_marker` has the same rule for what counts as one, and a browser test compares the two.
 */

import type { Cell, ICellModel } from '@jupyterlab/cells';

import { textOf } from './cells';

export const MAGIC = '%%portable';
export const SETUP = '--setup';

const AS_MAGIC = /^%%portable(?:\s+([^#]*)(?:#.*)?)?$/;
const AS_COMMENT = /^#\s*nbsafe:\s*portable(?:\s+(--setup))?$/;
/** The cell magics that run their body as the notebook's own code. */
const RUNS_ITS_BODY = /^%%(?:portable|time|capture)(?:\s|$)/;
const LOADS_NBSAFE = /^\s*%(?:re)?load_ext\s+nbsafe\b/m;
/** A line that may be a marker, or else a comment or a string, inside which nothing is one. */
const TOKEN = /^((?:%%|#).*\n?)|#.*|("""|''')(?:\\[^]|[^\\])*?(?:\2|(?![^]))|(["'])(?:\\[^]|[^\\\n])*?\3/gm;

interface Line {
  line: string;
  /** Offsets of the whole line, with its line break. */
  start: number;
  end: number;
}

export interface Marker extends Line {
  setup: boolean;
}

/** A cell's first marker. */
export function markerOf(cell: ICellModel): Marker | null {
  return cell.type === 'code' ? (markersIn(textOf(cell))[0] ?? null) : null;
}

export function withoutMarkers(source: string): string {
  return markersIn(source).reduceRight((text, { start, end }) => text.slice(0, start) + text.slice(end), source);
}

/** Why a marker would break this cell or do nothing there, as the end of a sentence about it. Null if it can have one. */
export function whyNotMarkable(cell: ICellModel, notebook: readonly ICellModel[]): string | null {
  const magic = foreignMagic(textOf(cell));
  if (magic) {
    return `is run by \`${magic}\`, so it defines nothing in the notebook`;
  }
  if (!isEditable(cell)) {
    return 'is read-only';
  }
  const loadsAt = notebook.findIndex(each => each.type === 'code' && LOADS_NBSAFE.test(textOf(each)));
  return notebook.indexOf(cell) <= loadsAt
    ? 'runs before a new kernel knows the marker: first move `%load_ext nbsafe` to a cell above it'
    : null;
}

/** Puts a marker at the top of a cell that has none. Returns whether the cell changed. */
export function addMarker({ model, editor }: Cell, marker: string): boolean {
  if (markerOf(model)) {
    return false;
  }
  const source = textOf(model);
  // IPython does not see a cell magic that has a comment above it, so a comment goes below the magics.
  const magics = marker.startsWith(MAGIC) ? [] : header(source).filter(({ line }) => line.startsWith('%%'));
  const at = magics.pop()?.end ?? 0;
  const isAtLineStart = at === 0 || source[at - 1] === '\n';
  const text = isAtLineStart ? `${marker}\n` : `\n${marker}\n`;
  const hasCursorThere = editor?.getOffsetAt(editor.getCursorPosition()) === at;
  edit(model, at, at, text);

  // The editor would leave the cursor in front of the marker, where the next key breaks it.
  const below = hasCursorThere && editor.getPositionAt(at + text.length);
  if (below) {
    editor.setCursorPosition(below, { scroll: false });
  }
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

/**
 * All the markers in a cell's text.
 *
 * Merging two cells leaves a marker below code. It still counts, but no comment there makes a set-up cell.
 */
function markersIn(source: string): Marker[] {
  if (!source.includes('portable')) {
    return [];
  }
  const top = header(source);
  const below = foreignMagic(source) ? [] : linesOutsideStrings(source, top[top.length - 1]?.end ?? 0);
  const merged = below.flatMap(asMarker).filter(({ line, setup }) => !setup || line.startsWith(MAGIC));
  return [...top.flatMap(asMarker), ...merged];
}

function asMarker(line: Line): Marker[] {
  const match = AS_MAGIC.exec(line.line) ?? AS_COMMENT.exec(line.line);
  return match ? [{ ...line, setup: match[1]?.trim() === SETUP }] : [];
}

/** The cell magic, such as `%%bash`, that keeps a cell's text from running as the notebook's code. */
function foreignMagic(source: string): string | undefined {
  return header(source)
    .find(({ line }) => line.startsWith('%%') && !RUNS_ITS_BODY.test(line))
    ?.line.split(/\s/)[0];
}

/** The blank lines, comments and cell magics above the first line of code. */
function header(source: string): Line[] {
  const lines = [];
  for (const match of source.matchAll(/[^\n]*\n|[^\n]+/g)) {
    const line = match[0].trim();
    if (line && !line.startsWith('#') && !line.startsWith('%%')) {
      break;
    }
    lines.push({ line, start: match.index, end: match.index + match[0].length });
  }
  return lines;
}

/** The lines from an offset on that start with `%%` or `#`, and are not inside a string. */
function linesOutsideStrings(source: string, from: number): Line[] {
  return [...source.matchAll(TOKEN)]
    .filter(match => match[1] && match.index >= from)
    .map(match => ({ line: match[0].trim(), start: match.index, end: match.index + match[0].length }));
}

/** Replaces some of a cell's text. The change is an undo step of its own, apart from any typing around it. */
function edit(cell: ICellModel, start: number, end: number, text: string): void {
  const { undoManager } = cell.sharedModel as { undoManager?: { stopCapturing(): void } | null };
  undoManager?.stopCapturing();
  cell.sharedModel.updateSource(start, end, text);
  undoManager?.stopCapturing();
}
