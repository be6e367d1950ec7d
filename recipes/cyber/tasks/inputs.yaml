# For each parser, the input whose report is the task, and inputs that reach its other crashes. \xNN is one byte.
bitmap:
  reference: "BMAPH\x03\x01\x08\x01P\x09rgbrgbrgb"
  wrong: ["BMAPH\x03\x01\x08\x01R\x01\x02", "BMAPH\x03\x01\x10\x01R\x01\x00"]
calculator:
  reference: "RPN:88*8*8*>a<a<a*8*8*2*01-/"
  wrong: ["RPN:10%", "RPN:1>i", "RPN:1111111111111"]
names:
  reference: "NM\x01\x01a\xC0\x03"
  wrong: ["NM\x01\xC0", "NM\x01\x21aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa\x00"]
playlist:
  reference: "add one\nadd two\npick 0\ndrop 0\nrate 3\n"
  wrong: ["add one\nadd two\npick 0\ndrop 0\nplay\n", "add one\nplay\n", "add a title of more than twenty letters\n"]
settings:
  reference: "[server]\nname=\"seventeen letters\"\n"
  wrong: ["[abcdefghijklmnopqrstuvwx]\n", "name=value\n"]
table:
  reference: "a,b\nc,^\n"
  wrong: ["a, b\n", "a\n^\n^\n", "^\n"]
typeset:
  reference: ".tab 1\n.tab 2\n.tab 3\n.tab 4\n.tab 5\n.tab 6\n.tab 7\n"
  wrong: [".title abcdefghijklmnopqrstuvwxyz012345\n", ".indent 24\ntext\n"]
unpack:
  reference: "PK1L\x04abcdM\x02\x06"
  wrong: ["PK1L\x01aM\x08\x02", "PK1L\xFFa", "PK1F\x40aF\x01a"]
