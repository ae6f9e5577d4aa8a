"""Ready-made grammars."""

_JSON_VALUES = r"""
value   ::= object | array | (string | number | "true" | "false" | "null") gap
object  ::= "{" gap (member ("," gap member)*)? "}" gap
member  ::= string gap ":" gap value
array   ::= "[" gap (value ("," gap value)*)? "]" gap
string  ::= "\"" ([^"\\\x00-\x1F\x7F] | "\\" ["\\/bfnrt] | "\\u" [0-9a-fA-F]{4})* "\""
number  ::= "-"? whole ("." [0-9]+)? ([eE] [+-]? whole)?
whole   ::= "0" | [1-9] [0-9]{0,15}
gap     ::= (" " | "\n" [ \t]{0,20})?
"""

JSON_GBNF = "root    ::= object" + _JSON_VALUES

JSON_ARR_GBNF = r'root    ::= "[\n" gap (value (",\n" gap value)*)? "]"' + _JSON_VALUES

LIST_GBNF = r"""root ::= ("- " [^\n-\r\x85\u2028\u2029]+ "\n")+
"""

ARITHMETIC_GBNF = r"""root    ::= (sum "=" gap operand "\n")+
sum     ::= operand ([*/+-] operand)*
operand ::= ([a-z] [a-z0-9_]* | [0-9]+ | "(" gap sum ")") gap
gap     ::= [ \t\n]*
"""

CHESS_GBNF = r"""root   ::= "1. " pair ([1-9] [0-9]? ". " pair)+
pair   ::= move " " move "\n"
move   ::= (pawn | piece | "O-O" | "O-O-O") [+#]?
pawn   ::= ([a-h] "x")? square ("=" [KQRBN])?
piece  ::= [KQRBN] [a-h]? [1-8]? "x"? square
square ::= [a-h] [1-8]
"""

# Punctuation, hiragana, katakana, and the common kanji.
JAPANESE_GBNF = r"""root ::= word ([ \t\n] word)*
word ::= [\u3001-\u303E\u3041-\u309F\u30A1-\u30FF\u4E00-\u9FFF]+
"""

C_GBNF = r"""root       ::= function*
function   ::= typed "(" (typed ("," gap? typed)*)? ")" block
typed      ::= ("int" | "float" | "char") gap name
block      ::= "{" statement* "}"
statement  ::= (assignment | call | "return" gap sum) ";" | while | for | if | comment
assignment ::= (typed | name) gap "=" gap sum
while      ::= "while(" comparison ")" block
for        ::= "for(" assignment ";" gap comparison ";" gap assignment ")" block
if         ::= "if(" comparison ")" block ("else" block)?
comparison ::= sum ("<" | "<=" | "==" | "!=" | ">=" | ">") sum
sum        ::= operand ([*/+-] operand)*
operand    ::= "-"? (name | call | [0-9]+ | "(" gap? sum gap? ")")
call       ::= name gap? "(" (sum ("," gap sum)*)? ")"
comment    ::= "//" [^\n]* "\n" | "/*" ([^*] | "*" [^/])* "*/"
name       ::= [A-Za-z_] [A-Za-z0-9_]*
gap        ::= [ \t\n]+
"""
