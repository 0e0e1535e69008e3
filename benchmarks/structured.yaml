# Tasks for benchmarks/structured.py, model-written for this project. Nothing was tuned on them.
# A field is a type's name, a list of choices, {items: FIELD, most: N} for a list, or an object.
- ask: "Extract the contact: Priya Raman, a civil engineer in Leeds, can be reached at priya@example.org."
  fields: {name: string, occupation: string, city: string, email: string}
- ask: "Extract the order: 3 boxes of green tea at 4.50 each, to be delivered to Porto."
  fields: {product: string, quantity: integer, unit_price: number, destination: string}
- ask: "Classify this review: The battery died after two days and nobody answered my emails."
  fields: {sentiment: [positive, neutral, negative], topic: string, needs_reply: boolean}
- ask: "Extract the flight: BA117 leaves London at 08:25 and lands in New York at 11:05."
  fields: {flight_number: string, origin: string, destination: string, departure: string, arrival: string}
- ask: "Give facts about the planet Mars."
  fields: {name: string, position_from_sun: integer, moons: {items: string, most: 3}, has_rings: boolean}
- ask: "Write a short recipe for pancakes."
  fields: {title: string, servings: integer, ingredients: {items: string, most: 5}, minutes: integer}
- ask: "Triage this ticket: Since the update I cannot log in on my phone, and payroll is due today."
  fields: {category: [billing, account, bug, other], priority: [low, medium, high], summary: string}
- ask: "Describe the novel Moby-Dick."
  fields: {title: string, author: string, year: integer, genres: {items: string, most: 3}}
- ask: "Make a calendar entry: lunch with Tomas on Friday at noon in the canteen, for 45 minutes."
  fields: {title: string, day: string, time: string, location: string, duration_minutes: integer}
- ask: "Call the weather tool for: Will it rain in Nairobi over the next three days?"
  fields: {name: [get_weather], arguments: {city: string, days: integer, unit: [celsius, fahrenheit]}}
- ask: "List the people and places in: Amara met Lucas in Lisbon before flying to Dakar."
  fields: {people: {items: string, most: 4}, places: {items: string, most: 4}}
- ask: "Translate into French: Good morning, how are you?"
  fields: {source_language: string, target_language: string, translation: string}
- ask: "Invent a character for a fantasy game."
  fields: {name: string, class: [warrior, mage, rogue], level: integer, stats: {strength: integer, wisdom: integer}}
- ask: "Parse the address: 14 Mill Lane, Cambridge, CB2 1RX, United Kingdom."
  fields: {street: string, city: string, postcode: string, country: string}
- ask: "A shirt costs 20 dollars and is 25% off. What is the price now?"
  fields: {reasoning: string, answer: number}
- ask: "Parse this log line: 2024-03-02 14:07:55 ERROR db connection refused on port 5432"
  fields: {date: string, time: string, level: [DEBUG, INFO, WARNING, ERROR], message: string, port: integer}
- ask: "Give facts about Japan."
  fields: {country: string, capital: string, currency: string, languages: {items: string, most: 2}, is_island: boolean}
- ask: "Write a quiz question about the water cycle."
  fields: {question: string, options: {items: string, most: 4}, correct_index: integer}
- ask: "Extract the job offer: Northwind seeks a remote data analyst with SQL and Python, paying 62000 a year."
  fields: {company: string, role: string, remote: boolean, skills: {items: string, most: 4}, salary: integer}
- ask: "Make a to-do list for moving house."
  fields: {tasks: {items: {task: string, done: boolean}, most: 3}}
- ask: "Is this message spam? You have won a free cruise! Send your card number to claim it."
  fields: {is_spam: boolean, confidence: number, reason: string}
- ask: "Describe the chemical element iron."
  fields: {name: string, symbol: string, atomic_number: integer, state: [solid, liquid, gas]}
- ask: "Extract the result: Rovers beat United 3-1 at Hill Park on Saturday."
  fields: {home: {team: string, goals: integer}, away: {team: string, goals: integer}, venue: string}
- ask: "Turn this into a command: Dim the kitchen lights to 30 percent."
  fields: {device: string, room: string, action: [turn_on, turn_off, dim], value: integer}
- ask: "Define the word 'fragile'."
  fields: {word: string, part_of_speech: [noun, verb, adjective, adverb], definition: string, synonyms: {items: string, most: 3}}
- ask: "Extract the invoice: No. 2291 from Birch Ltd, for 840.00 euros, due on 30 June, still unpaid."
  fields: {invoice_number: integer, vendor: string, total: number, currency: string, due_date: string, paid: boolean}
- ask: "Plan a two-day visit to Rome."
  fields: {city: string, days: {items: {day: integer, activity: string}, most: 2}}
- ask: "Describe this function: def area(width, height): return width * height"
  fields: {function_name: string, parameters: {items: string, most: 4}, returns: string, description: string}
- ask: "Extract the advert: 2016 Honda Civic, blue, 71000 miles, manual, asking 9500."
  fields: {make: string, model: string, year: integer, color: string, mileage: integer, price: integer}
- ask: "Draft an email asking Jo to move tomorrow's meeting to Thursday."
  fields: {to: string, subject: string, body: string}
- ask: "Give facts about the emperor penguin."
  fields: {species: string, habitat: string, diet: [carnivore, herbivore, omnivore], can_fly: boolean}
- ask: "Book a table: four people at Casa Verde, 7 pm, outdoors, under the name Okafor."
  fields: {restaurant: string, guests: integer, time: string, outdoor: boolean, name: string}
- ask: "Summarise: The council voted to build a new library, which will open next spring and cost two million."
  fields: {headline: string, summary: string, keywords: {items: string, most: 3}}
- ask: "Write settings for a web server on port 8080, with TLS off and four workers."
  fields: {host: string, port: integer, tls: boolean, workers: integer, log_level: [debug, info, error]}
- ask: "Suggest a short workout for a beginner."
  fields: {level: string, exercises: {items: {name: string, sets: integer, reps: integer}, most: 3}}
- ask: "Convert 12 kilometres to miles."
  fields: {input: {value: number, unit: string}, output: {value: number, unit: string}}
- ask: "Correct the grammar: She go to school every days."
  fields: {original: string, corrected: string, errors: integer}
- ask: "Extract the listing: a two-bedroom flat in Graz with a balcony, 780 a month, no pets."
  fields: {type: [house, flat, room], bedrooms: integer, city: string, rent: integer, pets_allowed: boolean}
- ask: "Give the pros and cons of cycling to work."
  fields: {pros: {items: string, most: 2}, cons: {items: string, most: 2}}
- ask: "Write a commit message for a fix to a crash when the settings file is empty."
  fields: {type: [feat, fix, docs, test], scope: string, subject: string, breaking: boolean}
