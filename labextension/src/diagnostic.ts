/**
 * Reads the JSON form of a diagnostic, which the kernel writes (see nbsafe/diagnostics/).
 *
 * A saved output can hold anything, so every field is checked. The small readers at the end throw on a wrong type.
 */

import type { ICellModel, ICodeCellModel } from '@jupyterlab/cells';

export const MIME_TYPE = 'application/vnd.nbsafe.diagnostic+json';
const FORMAT = 1;

// Far above what nbsafe writes. They keep a forged output from freezing the page.
const LONGEST_TEXT = 20_000;
const LONGEST_LIST = 100;

export const SEVERITY_LABELS = { error: 'Error', warning: 'Warning', note: 'Note' };
export type Severity = keyof typeof SEVERITY_LABELS;

/** A cell as the kernel knows it: by its id, and by the execution count of one run. */
export interface CellReference {
  id: string | null;
  count: number | null;
}

/** Lines count from 1. Columns count from 0, in code points. */
export interface Location extends CellReference {
  line: number;
  column: number;
  endLine: number;
  endColumn: number;
  sourceLine: string;
}

export interface Definition extends CellReference {
  name: string;
  line: number | null;
}

export interface Diagnostic {
  id: string;
  severity: Severity;
  code: string;
  message: string;
  path: string;
  notes: string[];
  help: string;
  explanation: string;
  location: Location | null;
  definedIn: Definition[];
  /** What the fix does is for the kernel to say. */
  hasFix: boolean;
}

/** Null for anything malformed, and for a format that this version does not know. */
export function readDiagnostic(value: unknown): Diagnostic | null {
  try {
    const data = record(value);
    const severity = text(data.severity);
    if (data.format !== FORMAT || !Object.hasOwn(SEVERITY_LABELS, severity)) {
      return null;
    }
    return {
      id: text(data.id),
      severity: severity as Severity,
      code: text(data.code),
      message: text(data.message),
      path: text(data.path ?? ''),
      notes: list(data.notes, text),
      help: text(data.help ?? ''),
      explanation: text(data.explanation ?? ''),
      location: optional(data.location, location),
      definedIn: list(data.defined_in, definition),
      hasFix: optional(data.fix, record) !== null
    };
  } catch {
    return null;
  }
}

/** What to show for an output that `readDiagnostic` refuses. */
export function plainMessage(bundle: Readonly<Record<string, unknown>>): string {
  const data = Object(bundle[MIME_TYPE]) as Record<string, unknown>;
  const found = [data.text, bundle['text/plain'], data.message].find(item => typeof item === 'string' && item !== '');
  return text(found ?? 'This nbsafe message cannot be read. Run the cell again to see it.');
}

/** The readable diagnostics among a cell's outputs. */
export function diagnosticsIn(cell: ICellModel): Diagnostic[] {
  if (cell.type !== 'code') {
    return [];
  }
  const { outputs } = cell as ICodeCellModel;
  return Array.from({ length: outputs.length }, (_, index) => outputs.get(index))
    .filter(output => output.type === 'display_data' && MIME_TYPE in output.data)
    .flatMap(output => readDiagnostic(output.data[MIME_TYPE]) ?? []);
}

function reference(value: unknown): CellReference {
  const data = record(value);
  return { id: optional(data.cell_id, text), count: optional(data.execution_count, whole) };
}

function location(value: unknown): Location {
  const data = record(value);
  return {
    ...reference(data),
    line: whole(data.line),
    column: whole(data.column),
    endLine: whole(data.end_line),
    endColumn: whole(data.end_column),
    sourceLine: source(data.source_line)
  };
}

function definition(value: unknown): Definition {
  const data = record(value);
  return { ...reference(data), name: text(data.name), line: optional(data.line, whole) };
}

function record(value: unknown): Record<string, unknown> {
  check(typeof value === 'object' && value !== null);
  return value as Record<string, unknown>;
}

/** Text that is compared and never shown, so it is kept whole. */
function source(value: unknown): string {
  check(typeof value === 'string');
  return value;
}

function text(value: unknown): string {
  return source(value).slice(0, LONGEST_TEXT);
}

function whole(value: unknown): number {
  check(typeof value === 'number' && Number.isSafeInteger(value) && value >= 0);
  return value;
}

function list<T>(value: unknown, read: (item: unknown) => T): T[] {
  const items = value ?? [];
  check(Array.isArray(items) && items.length <= LONGEST_LIST);
  return items.map(read);
}

function optional<T>(value: unknown, read: (item: unknown) => T): T | null {
  return value === null || value === undefined ? null : read(value);
}

function check(condition: boolean): asserts condition {
  if (!condition) {
    throw new TypeError('malformed diagnostic');
  }
}
