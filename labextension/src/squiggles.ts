/**
 * Wavy underlines in a cell's editor. `@codemirror/lint` would draw them too, but its current releases need a newer
 * CodeMirror than JupyterLab 4.0 has, and a language server's diagnostics would replace ours.
 */

import { StateEffect, StateField, type Text } from '@codemirror/state';
import { Decoration, type DecorationSet, EditorView } from '@codemirror/view';
import type { CodeMirrorEditor } from '@jupyterlab/codemirror';

import { headline } from './card';
import type { Diagnostic, Location } from './diagnostic';
import { paragraph } from './dom';
import { Tooltip } from './tooltip';

const CLASS = 'nbsafe-squiggle';

const replaceAll = StateEffect.define<DecorationSet>();

/** An editor's squiggles. Any edit removes them, as their positions may no longer be right. */
const squiggles = StateField.define<DecorationSet>({
  create: () => Decoration.none,
  update: (current, { effects, docChanged }) =>
    effects.find(effect => effect.is(replaceAll))?.value ?? (docChanged ? Decoration.none : current),
  provide: field => [EditorView.decorations.from(field), EditorView.domEventHandlers({ mouseover: showMessages })]
});

/** Replaces an editor's squiggles. An editor that never had any is left as it is. */
export function drawSquiggles(editor: CodeMirrorEditor, diagnostics: Diagnostic[]): void {
  const view = editor.editor;
  const drawn = view.state.field(squiggles, false);
  if (!diagnostics.length && !drawn?.size) {
    return;
  }
  if (!drawn) {
    editor.injectExtension(squiggles);
  }
  const marks = diagnostics.flatMap(diagnostic => {
    const range = diagnostic.location && rangeOf(diagnostic.location, view.state.doc);
    const attributes = { 'data-nbsafe-severity': diagnostic.severity };
    return range ? Decoration.mark({ class: CLASS, attributes, diagnostic }).range(...range) : [];
  });
  view.dispatch({ effects: replaceAll.of(Decoration.set(marks, true)) });
}

/** The offsets to underline. Null unless the line still reads as it did when the diagnostic was made. */
function rangeOf({ line, column, endLine, endColumn, sourceLine }: Location, doc: Text): [number, number] | null {
  if (line < 1 || endLine < line || endLine > doc.lines || doc.line(line).text.trimEnd() !== sourceLine.trimEnd()) {
    return null;
  }
  const [from, to] = [offset(doc, line, column), offset(doc, endLine, endColumn)];
  return from < to ? [from, to] : null;
}

/** Python counts code points, and the editor UTF-16 units. */
function offset(doc: Text, line: number, column: number): number {
  const { from, text } = doc.line(line);
  return from + [...text].slice(0, column).join('').length;
}

/** Opens a tooltip with every diagnostic that is underlined under the pointer. */
function showMessages(event: MouseEvent, view: EditorView): void {
  const anchor = (event.target as HTMLElement).closest<HTMLElement>(`.${CLASS}`);
  if (!anchor || event.buttons || Tooltip.isOpenOn(anchor)) {
    return;
  }
  const at = view.posAtDOM(anchor);
  const content: Node[] = [];
  view.state.field(squiggles).between(at, at, (_from, _to, { spec }) => {
    const { diagnostic } = spec as { diagnostic: Diagnostic };
    content.push(headline(diagnostic), paragraph(diagnostic.help));
  });
  if (content.length) {
    new Tooltip(anchor, ...content);
  }
}
