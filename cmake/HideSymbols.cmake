# cmake -DNM=<nm> -DOBJCOPY=<objcopy> -DFILE=<object> -P HideSymbols.cmake
# Makes all symbols local but the header's functions. objcopy cannot do that to the C++ runtime's
# "unique" symbols, so they get names that no other copy of the runtime has.
execute_process(COMMAND ${NM} --defined-only --extern-only --format=posix ${FILE}
                OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+ u " unique "${listing}")
list(TRANSFORM unique REPLACE "(.+) u " "\\1 libattn.\\1\n")
file(WRITE ${FILE}.renamed "# Old and new names\n" ${unique})
execute_process(COMMAND ${OBJCOPY} --redefine-syms=${FILE}.renamed --wildcard
                        --keep-global-symbol=attn_* --strip-debug ${FILE}
                COMMAND_ERROR_IS_FATAL ANY)
