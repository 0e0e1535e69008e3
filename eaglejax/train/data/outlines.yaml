# Outlines of user turns, for the target to fill in. Left alone it asks for little arithmetic or
# code, and seldom at length. The outlines were written by a language model.
#
#   {list}    an entry from that list under `words`
#   <<>>      the target writes until it ends its turn
#   <<text>>  the target writes until it has written that text
kinds:
  unprompted:
    share: 6
    outlines: ["<<>>"]

  writing:
    share: 13
    outlines:
      - "{write} {genre} about<<>>"
      - "{write} {genre} about {topic}<<>>"
      - "{write} {genre} about {subject}<<.>>"
      - "{write} {genre} that<<>>"
      - "{write} {genre} for<<.>> Make sure to<<.>>"
      - "Help me write {genre}<<>>"
      - "Could you write {genre}<<?>>"
      - "Describe<<>>"
      - "Edit this paragraph to fix its grammar:\n<<>>"
      - "Rewrite the following in a more<<:>><<>>"
      - "Suggest {small} ideas for<<>>"

  role-play:
    share: 7
    outlines:
      - "{pretend} {role}<<.>><<>>"
      - "{pretend} {role}.<<?>>"
      - "{pretend} a<<.>> How would you<<?>>"
      - "{pretend} {role}. I will<<.>> My first question is: \"<<\">>"
      - "I am {role} and<<>>"

  knowledge:
    share: 15
    outlines:
      - "{ask}<<>>"
      - "{ask} {topic}<<>>"
      - "Explain {topic}<<.>><<>>"
      - "In {field},<<?>>"
      - "I am studying {field}.<<?>>"
      - "How has {topic}<<?>>"
      - "Compare {topic} and<<>>"
      - "Create a plan for<<>>"
      - "{ask} {subject}<<>>"
      - "I have a question about {subject}.<<?>>"
      - "Give me advice on {subject}<<.>>"

  reasoning:
    share: 5
    outlines:
      - "{name} is {relation}<<?>> {steps}"
      - "Here is a riddle:<<?>>"
      - "Suppose<<?>> {steps}"
      - "If all<<?>>"
      - "Which of these<<?>>\n<<>>"
      - "There are three<<?>>"
      - "You see<<.>> What could be the reason?"
      - "Read this and choose the best answer:\n<<?>>\na)<<\n>>b)<<\n>>c)<<\n>>"

  extraction:
    share: 6
    outlines:
      - "{extract}\n\n{passage}<<>>"
      - "{passage}<<\n>>\n{extract}"
      - "Given the following<<:>>\n1.<<\n>>2.<<\n>>3.<<\n>>Return the answer as {format}."
      - "Extract<<.>> Use {format}.\n\n{passage}<<\n>>"

  long:
    share: 3
    outlines:
      - "Read this article about {topic}.\n\n{passage}<<\n>>\n<<\n>>\n{passage}<<\n>>\n<<\n>>\n{extract}"
      - "Here are my notes on {subject}:\n\n-<<\n>>-<<\n>>-<<\n>>-<<\n>>-<<\n>>\nTurn them into {genre}."
      - "{name}:<<\n>>{name}:<<\n>>{name}:<<\n>>{name}:<<\n>>\nWhat did they agree on?"
      - "```python\nclass<<\n\n>>    def<<\n\n>>    def<<\n\n>>    def<<\n\n>>```\n{revise code}"

  mathematics:
    share: 5
    outlines:
      - "{maths}<<>>"
      - "{maths}<<?>>"
      - "What is {number} {operator} {number}{number}? {steps}"

  word problems:
    share: 22
    follow-ups: ["Check that answer.", "What if<<?>>", "{question}<<?>>", "Explain the last step."]
    outlines:
      - "{name} {does} {number} {things}<<?>>{solve}"
      - "{name} {does} {number} {things}<<.>> {then}<<.>> {question}<<?>>{solve}"
      - "{name} {does} {small} times as many {things} as {name}<<.>><<.>> {question}<<?>>{solve}"
      - "{name} {activity}<<.>> {then}<<.>> {question}<<?>>{solve}"
      - "{name} {activity}<<?>>{solve}"
      - "{place} {does} {number} {things}<<.>> {then}<<.>> {question}<<?>>{solve}"
      - "{place} charges ${number}<<?>>{solve}"
      - "There are {number} {things}<<.>> {then}<<?>>{solve}"
      - "Question: {name} {activity}<<?>>\nAnswer:"

  function completion:
    share: 15
    follow-ups: ["{revise code}"]
    outlines:
      - "{complete}\n\n```python\n{imports}def {function}({arguments}):\n    \"\"\"{summary}<<.>>\n{examples}<<\"\"\">>\n```"
      - "{complete}\n\n{imports}def {function}({arguments}):\n    \"\"\"{summary}<<.>>\n{examples}<<\"\"\">>\n"
      - "{complete}\n```python\n{imports}def {verb}_<<(>>{typed}) -> {type}:\n    \"\"\"{summary}<<.>><<\n>>    >>><<\"\"\">>\n```"
      - "{complete}\n{imports}def {function}({typed}) -> {type}:\n    \"\"\"{summary}<<\n>>    >>><<\"\"\">>\n"
      - "{imports}def {function}({arguments}):\n    \"\"\"{summary}<<.>>\n{examples}<<\"\"\">>\n"

  programming:
    share: 7
    follow-ups: ["{revise code}"]
    outlines:
      - "Write a Python function that<<>>"
      - "Write a function to<<>>"
      - "Write a {language} program<<>>"
      - "Implement<<.>> Use {language}."
      - "Given {data}<<>>"
      - "Find the bug in this code:\n```python\ndef {function}(<<```>>"

# For the kinds that have none of their own.
follow-ups:
  - "<<>>"
  - "{ask}<<?>>"
  - "Thanks. Now<<.>>"
  - "Can you<<?>>"
  - "Rewrite your answer {manner}."
  - "Say more about the<<.>>"
  - "I do not think that is right, because<<.>>"

words:
  manner:
    [in two sentences, for a child, as a list, more formally, with an example, as a poem,
     in the first person, in a friendlier tone]
  revise code:
    [Add comments to this code., Write tests for it., "Can you make it faster?", Explain how it works.,
     "What happens if the input is empty?", Rewrite it with recursion., Add type hints.,
     "What is its time complexity?"]
  operator: [plus, minus, times, divided by, "+", "*", "% of"]
  subject:
    [gardening, a job interview, buying a house, learning Spanish, volcanoes, the French Revolution,
     chess, public speaking, diabetes, marathon training, the stock market, Shakespeare, whales,
     cybersecurity, baking bread, the solar system, meditation, parenting, electric cars, Buddhism,
     photography, the United Nations, recycling, a trip to Italy, antibiotics, video games, Africa,
     retirement savings, the human brain, architecture, dinosaurs, coffee, World War II, databases,
     customer service, classical music, rainforests, human rights, camping, a wedding, bees, India,
     time management, genetics, the weather, starting a business, Greek philosophy, basketball, dogs,
     neural networks, immigration, fashion, the Middle Ages, anxiety, trains, copyright, Brazil,
     thermodynamics, a mystery, the Arctic, elections, painting, plumbing, linguistics, a dragon,
     cloud computing, earthworms, insurance, a haunted house, calculus, the Olympics, China, grief]
  write: [Write, Write, Compose, Draft, Create, Craft, Please write, I need]
  genre:
    [a short story, a poem, an email, a formal letter, a blog post, an essay, a speech, a headline,
     a product description, a review, a dialogue, a news report, a paragraph, an outline, a song,
     a persuasive message, an opening scene, a cover letter, a character sketch, a travel guide]
  topic:
    [climate change, photosynthesis, the Roman Empire, inflation, machine learning, black holes,
     the immune system, democracy, renewable energy, evolution, the Renaissance, social media, DNA,
     earthquakes, supply and demand, the Cold War, electricity, jazz, sleep, remote work, gravity,
     the ocean, ethics, vaccines, the internet, ancient Egypt, chemical reactions, modern art, cities,
     probability, nutrition, friendship, space travel, taxation, quantum mechanics, education, law,
     the Industrial Revolution, bridges, Japan, cooking, mythology, advertising, farming, football]
  field:
    [physics, chemistry, biology, economics, history, philosophy, statistics, engineering, medicine,
     psychology, literature, computer science, geography, political science, business, music]
  pretend: [Pretend you are, Imagine you are, Act as, You are, Take on the role of, Speak as]
  role:
    [a doctor, a pirate captain, a maths teacher, a detective, a chef, a travel agent, a robot,
     a famous scientist, a medieval knight, a career coach, a translator, a poet, a lawyer, an old tree,
     a software engineer, an astronaut, a film critic, a therapist, a historian, a company founder]
  ask:
    [What is, What are, What are the main, How does, How do, How can I, Why is, Why do, Explain,
     Can you explain, Tell me about, Discuss, List, Describe how, Give an overview of, Analyze,
     What would happen if, What is the difference between, Which, Provide examples of]
  relation: [taller than, the father of, older than, sitting next to, the sister of, in a race with]
  steps: [Explain your reasoning., Think step by step., "Why?", Explain your answer.]
  extract:
    ["Summarize this text.", "List the people, places and dates in this text.",
     "Extract the key facts from the passage as JSON.", "Is this positive, negative or neutral?",
     "What are the main points of this article?", "Put the figures in this report in a table.",
     "Identify the topic of the passage and explain why."]
  passage:
    [In 19, Last year, The company, Researchers at, "On Monday,", I bought this, The film, Dear,
     According to, The city of, In the first quarter, A new study, During the]
  format: [JSON, a JSON array, CSV, a table, a bulleted list, YAML]
  maths:
    [Solve for x, Find the area of, What is the probability that, A triangle has, If x +, Simplify,
     "Given that f(x) =", What is the remainder when, Find all integers, Calculate the, The sum of]
  name:
    [Alice, Ben, Carla, David, Elena, Frank, Grace, Hassan, Irene, Jack, Kim, Liam, Maria, Noah,
     Olivia, Peter, Rosa, Sam, Tina, Victor, Wendy, John, Mary, James, Sarah, Tom, Lisa, Mark, Emma,
     Mike, Anna, Paul, Julie, Raj, Mei, Carlos, Jenny, Tim, Betty, Greg, Mr. Lee, Mrs. Brown, A farmer,
     A baker, Darnell, Yuki, Priya, Leopold, Marisol, Terrence, Gwen, Cedric, Nadia, Bartholomew]
  place:
    [A shop, A school, A bakery, A factory, A farm, A library, A restaurant, A company, A zoo,
     A theater, A hotel, A class, The museum, A garden center, A football club, A gym]
  does: [has, has, buys, bought, sells, sold, makes, needs, collects, orders, uses, gives away]
  things:
    [apples, books, cookies, marbles, tickets, pencils, eggs, boxes of, bags of, cars, shirts, toys,
     stickers, flowers, chairs, cupcakes, pounds of, liters of, packs of, bottles of, coins, cards,
     chickens, pizzas, dozen, pairs of shoes, oranges, fish, trees, balloons, gallons of, students]
  activity:
    [earns $, saves $, spends $, pays $, has $, wants to buy, works, runs, drives, walks, reads,
     is planning a party, is baking, goes to the store and buys, is twice as old as, takes, eats,
     decides to, is making, gets a 2, rents, invests $, plants, is filling, can paint, travels]
  then:
    [Each, Then, If, After that, The next day, Half of, She, He, They, It costs, The price of,
     Every week, On the second day, The rest, It takes, A third of, In addition, 20% of, The]
  question:
    [How many, How many, How much, How much money, How many more, How long, What is the total, If,
     What percentage, How many hours]
  solve:
    ["", "", "", "", "", " Show your work.", "\nLet's think step by step.", "\nSolve it step by step."]
  small: [2, 3, 4, 5, three, four, five]
  number:
    [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16, 18, 20, 24, 25, 28, 30, 32, 36, 40, 45, 48, 50, 60,
     64, 72, 75, 80, 90, 100, 120, 150, 180, 200, 240, 300, 400, 500, 800, 1200]
  complete:
    ["Complete the following Python function.", "Complete the following Python function:",
     "Complete this Python function.", "Complete the code below.", "Implement this function:",
     "Write the body of this Python function.", "Finish the function so that it does what its docstring says.",
     "Please complete the following code:"]
  imports:
    ["", "", "", "", "from typing import List\n\n\n", "from typing import List, Optional, Tuple\n\n\n",
     "import math\n\n\n"]
  function: ["{verb}_{noun}", "{verb}_{noun}", "{verb}_{adjective}_{noun}", "{adjective}_{noun}", "is_{adjective}"]
  verb:
    [count, find, get, sum, sort, remove, filter, check, reverse, merge, split, parse, encode, has,
     make, compare, convert, replace, rotate, select, add, max, min, next, swap, flatten, group]
  adjective:
    [even, odd, unique, longest, largest, smallest, prime, sorted, positive, negative, common, valid,
     balanced, first, last, nested, repeated, binary, upper, equal, missing, average, square]
  noun:
    [numbers, digits, words, vowels, string, list, elements, pairs, letters, factors, values, sum,
     substring, brackets, prefix, palindrome, product, index, sequence, duplicates, area, rows, keys,
     chars, divisors, intervals, median, date, grades, triples, spaces, power, distance]
  arguments: [n, n, s, lst, arr, text, x, "a, b", "x, y", "arr, k", "s, n", nums, "lst1, lst2", grid, words]
  typed:
    ["n: int", "text: str", "s: str", "numbers: List[int]", "values: List[float]", "a: int, b: int",
     "words: List[str], prefix: str", "items: list", "string: str", "x: float", "a: str, b: str"]
  type: [int, int, bool, str, float, "List[int]", "List[str]", list]
  summary:
    [" Return", "Return", "\n    Given a", "\n    Given a", " Given", "\n    You are given",
     "\n    Write a function that", "Create a function that", " Check if", " Find", "\n    This function takes"]
  examples:
    ["    >>>", "    >>>", "\n    Examples:\n   ", "    For example:\n   ", "\n    Example:\n   ", "   "]
  language: [Python, Python, Python, JavaScript, C++, Java, SQL, HTML]
  data: [an array of integers, a string, two sorted lists, a binary tree, a matrix, a linked list]
