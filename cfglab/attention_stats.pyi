# Leads editors and type checkers to the file in the root. A wheel has the file itself here.
from attention_stats import *
