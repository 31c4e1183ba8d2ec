"""`python -m chairlift`"""

from chairlift_command import main

main()
