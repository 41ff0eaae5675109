/** "Toggle Portable Cell": the command that adds or removes the marker, in the cell toolbar and the palette. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { type ICommandPalette, Notification } from '@jupyterlab/apputils';
import type { Cell, ICellModel } from '@jupyterlab/cells';
import type { INotebookTracker, Notebook } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

import { modelsOf } from './cells';
import { plain } from './dom';
import { portableIcon } from './icons';
import { addMarker, isEditable, markerOf, removeMarker, SETUP, whyNotMarkable } from './marker';
import type { Settings } from './settings';

/** schema/plugin.json puts it in the cell toolbar. */
const TOGGLE = 'nbsafe:toggle-portable';
const REFUSAL_SHOWN_MS = 8_000;

/** The ids of each notebook's set-up cells that are toggled off. Ids, because moving a cell replaces its model. */
const formerSetups = new WeakMap<Notebook, Set<string>>();

export function addToggleCommand(
  commands: JupyterFrontEnd['commands'],
  tracker: INotebookTracker,
  settings: Settings,
  palette: ICommandPalette | null
): void {
  const wasEditing = followEditMode(tracker);
  const activeCell = () => tracker.currentWidget?.content.activeCell?.model;
  const isMarked = () => {
    const cell = activeCell();
    return Boolean(cell && markerOf(cell));
  };

  commands.addCommand(TOGGLE, {
    label: args => (args.toolbar ? '' : 'Toggle Portable Cell'),
    caption: () => (isMarked() ? 'Remove the portable marker' : 'Make this cell portable, so that workers can use it'),
    icon: args => (args.toolbar ? portableIcon : undefined),
    isToggled: isMarked,
    isVisible: () => isPython(activeCell()),
    isEnabled: () => selectedCells(tracker).length > 0,
    execute: args => {
      const notebook = tracker.currentWidget?.content;
      if (!notebook) {
        return;
      }
      const shouldRemove = isMarked();
      const shouldEdit = notebook.mode === 'edit' || wasEditing();
      for (const cell of selectedCells(tracker)) {
        if (shouldRemove) {
          unmark(notebook, cell);
        } else {
          mark(notebook, cell, settings.values.marker);
        }
      }
      // The button takes the focus as soon as this has returned. The palette moves it a little later, as it closes.
      const later = args.toolbar ? queueMicrotask : setTimeout;
      later(() => takeFocusBack(notebook, shouldEdit));
    }
  });
  palette?.addItem({ command: TOGGLE, category: 'Notebook Cell Operations' });
  followActiveCell(tracker, () => commands.notifyCommandChanged(TOGGLE));
}

function mark(notebook: Notebook, cell: Cell, marker: string): void {
  const reason = markerOf(cell.model) ? null : whyNotMarkable(cell.model, modelsOf(notebook));
  if (reason) {
    Notification.warning(plain(`Not marked. This cell ${reason}.`), { autoClose: REFUSAL_SHOWN_MS });
    return;
  }
  const wasSetup = formerSetups.get(notebook)?.delete(cell.model.id);
  addMarker(cell, wasSetup ? `${marker} ${SETUP}` : marker);
}

function unmark(notebook: Notebook, { model }: Cell): void {
  if (markerOf(model)?.setup) {
    const ids = formerSetups.get(notebook) ?? new Set<string>();
    formerSetups.set(notebook, ids.add(model.id));
  }
  removeMarker(model);
}

/**
 * Gives a function that tells whether the user was editing at their last key or click in the notebook.
 *
 * Pressing the button or opening the palette ends edit mode before the command runs. Someone who then typed on would
 * be giving commands, and the "dd" of `def add` deletes the cell.
 */
function followEditMode(tracker: INotebookTracker): () => boolean {
  let wasEditing = false;
  const note = ({ target }: Event) => {
    const panel = tracker.currentWidget;
    if (target instanceof Node && panel?.node.contains(target)) {
      wasEditing = panel.content.mode === 'edit';
    }
  };
  window.addEventListener('pointerdown', note, true);
  window.addEventListener('keydown', note, true);
  return () => wasEditing;
}

/** A toolbar button keeps the focus after a click, and Shift+Enter would press it again instead of running the cell. */
function takeFocusBack(notebook: Notebook, shouldEdit: boolean): void {
  if (shouldEdit) {
    notebook.mode = 'edit';
    notebook.activeCell?.editor?.focus();
  } else {
    notebook.activeCell?.node.focus({ preventScroll: true });
  }
}

/** Calls `refresh` when another cell becomes active or the active one changes, as when the marker is typed. */
function followActiveCell(tracker: INotebookTracker, refresh: () => void): void {
  const receiver = {};
  tracker.activeCellChanged.connect((_, cell) => {
    Signal.disconnectReceiver(receiver);
    cell?.model.sharedModel.changed.connect(refresh, receiver);
    cell?.model.mimeTypeChanged.connect(refresh, receiver);
    refresh();
  });
}

function isPython(cell: ICellModel | undefined): boolean {
  return cell?.type === 'code' && cell.mimeType.includes('python');
}

/** The selected cells that the command can change. */
function selectedCells(tracker: INotebookTracker): Cell[] {
  const notebook = tracker.currentWidget?.content;
  const selected = notebook?.widgets.filter(cell => notebook.isSelectedOrActive(cell)) ?? [];
  return selected.filter(({ model }) => isPython(model) && isEditable(model));
}
