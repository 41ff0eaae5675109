"""Pure functions over source text and code objects. None of them looks at a namespace, or runs anything.

text         lines, indents and the compiler's warnings, without importing `ast`
marker       finds `%%portable` in a cell, and turns it into a comment
cell         a cell as the editor shows it
statements   which statements may be definitions, and what they bind and call
inputs       what a statement evaluates while it runs
bytecode     which globals compiled code uses
strings      which globals a formula or a query names
effects      what source may change
calls        the parallel calls that a cell is sure to make
"""
