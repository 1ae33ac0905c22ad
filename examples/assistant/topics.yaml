# What prompts.py asks about, all model-written. Each kind has its questions, and its topics for each split.
kinds:
  dishes:
    questions:
      - How do I make {}?
      - What goes well with {}?
      - What do I need for {}?
      - How long does it take to make {}?
      - Give me a tip for better {}.
      - Where can I eat good {}?
      - How should I store {}?
      - What can I have instead of {}?
      - Tell me about {}.
      - Is it healthy to eat {}?
    train: >-
      pizza, pasta, bread, rice, tomato soup, fried chicken, scrambled eggs, chocolate cake, apple pie, salad, sushi,
      tacos, curry, noodles, hamburgers, french fries, ice cream, cookies, steak, salmon, oatmeal, yogurt, sandwiches,
      mashed potatoes, cheesecake, muffins, waffles, chili, risotto, meatballs, popcorn, smoothies, hummus, bagels,
      roast turkey, lentil stew, grilled cheese, brownies, pickles, jam, sausages, shrimp, tofu, spinach, mushrooms,
      broccoli, couscous, pudding, doughnuts, bacon, cornbread, coleslaw, burritos, fudge, granola, pumpkin soup
    val: lasagna, porridge, pretzels, omelettes, gingerbread, falafel
    test: pancakes, dumplings, guacamole, croissants, paella, meatloaf, custard, biscuits, kebabs, ramen, scones, gravy
  animals:
    questions:
      - What do {} eat?
      - Where do {} live?
      - How long do {} live?
      - Tell me a fact about {}.
      - Are {} dangerous?
      - How big do {} get?
      - How do {} communicate?
      - Why are {} important?
      - Would {} make good pets?
      - What do {} look like?
    train: >-
      dogs, cats, horses, cows, sheep, pigs, chickens, ducks, lions, tigers, bears, wolves, foxes, rabbits, mice,
      elephants, monkeys, gorillas, zebras, whales, dolphins, sharks, turtles, snakes, frogs, lizards, eagles, owls,
      parrots, crows, bees, ants, spiders, butterflies, mosquitoes, crabs, jellyfish, deer, goats, bats, seals, pandas,
      koalas, cheetahs, hamsters, swans, pigeons, snails, worms, raccoons, moose, rhinos, llamas, lobsters, sloths
    val: otters, camels, peacocks, hedgehogs, crocodiles, ladybugs
    test: >-
      penguins, giraffes, kangaroos, octopuses, squirrels, beavers, flamingos, donkeys, hummingbirds, leopards,
      scorpions, ostriches
  places:
    questions:
      - What is {} famous for?
      - When is the best time to visit {}?
      - What should I see in {}?
      - What is the weather like in {}?
      - What do people eat in {}?
      - Which language is spoken in {}?
      - Where is {}?
      - How many people live in {}?
      - What should I pack for {}?
      - Tell me about the history of {}.
    train: >-
      France, Germany, Italy, Spain, Japan, China, India, Brazil, Canada, Mexico, Australia, Russia, Greece, Turkey,
      Sweden, Poland, Ireland, Scotland, Thailand, Korea, Argentina, Chile, Nigeria, Switzerland, Austria, Indonesia,
      London, Paris, Rome, Berlin, Tokyo, New York, Chicago, Sydney, Moscow, Madrid, Amsterdam, Venice, Dubai, Toronto,
      California, Texas, Florida, Alaska, Hawaii, Singapore, Istanbul, Prague, Cuba, Nepal, Denmark, Belgium, Colombia
    val: Finland, Morocco, Vienna, Jamaica, Seattle, Hungary
    test: Portugal, Iceland, Egypt, Norway, Peru, Kenya, Vietnam, Barcelona, Edinburgh, Boston, Croatia, Mongolia
  activities:
    questions:
      - How do I get better at {}?
      - What are the benefits of {}?
      - What do I need to start {}?
      - Give me a tip for {}.
      - Is {} hard to learn?
      - Why do people enjoy {}?
      - What is a common mistake in {}?
      - How often should I practice {}?
      - Is {} good for children?
      - Can you explain {} to me?
    train: >-
      running, swimming, cycling, hiking, yoga, tennis, football, basketball, golf, chess, painting, drawing, singing,
      dancing, cooking, baking, gardening, fishing, camping, reading, writing, photography, meditation, skiing, boxing,
      programming, public speaking, weightlifting, sewing, woodworking, driving, climbing, skating, poker, volleyball,
      baseball, acting, typing, sailing, karate, bird watching, playing the piano, playing the guitar, learning French,
      stretching, budgeting, volunteering, studying, negotiating, rowing, hockey, cricket
    val: archery, bowling, calligraphy, fencing, snorkeling, origami
    test: >-
      knitting, surfing, pottery, juggling, badminton, kayaking, gymnastics, skateboarding, embroidery, snowboarding,
      beekeeping, darts
  things:
    questions:
      - How does {} work?
      - How do I clean {}?
      - What should I look for when buying {}?
      - Who invented {}?
      - What is {} used for?
      - How much does {} cost?
      - What is {} made of?
      - How do I fix {}?
      - How long does {} last?
      - Do I really need {}?
    train: >-
      a car, a bicycle, a laptop, a phone, a camera, a television, a radio, a fridge, an oven, a washing machine,
      a vacuum cleaner, a printer, a battery, a light bulb, a clock, a mirror, a sofa, a carpet, a backpack, a tent,
      a guitar, a piano, a hammer, a drill, a ladder, a lock, a fan, a heater, a kettle, a blender, a razor, a pillow,
      a jacket, a wallet, a keyboard, a router, a speaker, a drone, a motorcycle, a boat, an engine, a pen, a candle,
      a frying pan, a shower, a toilet, a window, a fireplace, a thermometer, a calculator, a helmet, a suitcase
    val: a toaster, a compass, a trumpet, a hammock, a stapler, a lawn mower
    test: >-
      a microwave, a telescope, an umbrella, a dishwasher, a violin, a mattress, a toothbrush, a flashlight,
      a microscope, a parachute, a wheelbarrow, a thermostat
  ideas:
    questions:
      - Can you explain {}?
      - Why should I care about {}?
      - Tell me something surprising about {}.
      - What should a child know about {}?
      - How would you describe {}?
      - What is a common myth about {}?
      - How can I learn more about {}?
      - What causes {}?
      - What would the world be like without {}?
      - I have been thinking about {}.
    train: >-
      gravity, electricity, climate change, evolution, photosynthesis, democracy, the internet, artificial intelligence,
      black holes, the moon, the sun, the seasons, rain, snow, thunder, wind, hurricanes, the oceans, forests, deserts,
      vaccines, viruses, bacteria, genes, dreams, memory, language, music, money, taxes, interest rates, trade, history,
      friendship, happiness, love, time, light, sound, energy, atoms, the planets, stars, pollution, recycling, farming,
      religion, art, poetry, mathematics, statistics, elections, insurance, fashion, advertising, traffic, rust, fog
    val: glaciers, eclipses, magnetism, fossils, fermentation, droughts
    test: >-
      volcanoes, rainbows, earthquakes, inflation, tides, comets, tornadoes, erosion, auroras, avalanches, hibernation,
      geysers
  troubles:
    questions:
      - What should I do about {}?
      - How can I avoid {}?
      - What helps with {}?
      - I am struggling with {}.
      - Should I worry about {}?
      - What is the usual reason for {}?
      - My friend has trouble with {}. Any advice?
      - Who can help me with {}?
    train: >-
      a headache, a cold, a cough, a fever, back pain, stress, anxiety, boredom, loneliness, a sore throat, dry skin,
      bad breath, a flat tire, a slow computer, a leaking tap, noisy neighbors, a messy room, debt, a difficult boss,
      a job interview, an exam, a long commute, forgetfulness, shyness, anger, tiredness, allergies, a stiff neck,
      a stomach ache, weeds, a coffee stain, a lost key, a weak signal, spam, a broken heart, a picky eater, cold feet,
      poor sleep, an argument, a tight deadline, a blocked drain, a sprained ankle, a toothache, mold, wrinkles
    val: snoring, blisters, nightmares, dandruff, heartburn, clutter
    test: >-
      hiccups, sunburn, jet lag, insomnia, procrastination, stage fright, homesickness, a nosebleed, termites,
      motion sickness, cramps, a splinter
  people:
    questions:
      - Who was {}?
      - What is {} known for?
      - When did {} live?
      - Where was {} born?
      - What can we learn from {}?
      - Tell me a fact about {}.
    train: >-
      Albert Einstein, Isaac Newton, William Shakespeare, Napoleon, Julius Caesar, Abraham Lincoln, George Washington,
      Winston Churchill, Leonardo da Vinci, Pablo Picasso, Mozart, Charles Darwin, Thomas Edison, Nelson Mandela,
      Mahatma Gandhi, Martin Luther King, Queen Victoria, Jane Austen, Mark Twain, Charles Dickens, Plato, Aristotle,
      Alexander the Great, Christopher Columbus, Henry Ford, Walt Disney, Elvis Presley, Neil Armstrong, Alan Turing,
      Florence Nightingale, Joan of Arc, Vincent van Gogh, Benjamin Franklin, Sigmund Freud, Anne Frank, Nikola Tesla
    val: Rembrandt, Confucius, Chopin, Magellan, Tolstoy, Archimedes
    test: >-
      Beethoven, Cleopatra, Galileo, Marie Curie, Socrates, Michelangelo, Amelia Earhart, Hemingway, Marco Polo,
      Copernicus, Frida Kahlo, Pasteur
  jobs:
    questions:
      - What does {} do?
      - How do I become {}?
      - What skills does {} need?
      - What is the hardest part of being {}?
      - Describe a day in the life of {}.
      - What should I ask {}?
      - What is a good gift for {}?
    train: >-
      a doctor, a nurse, a teacher, a lawyer, an engineer, a chef, a farmer, a police officer, a journalist, a scientist,
      a musician, an actor, a writer, an accountant, an electrician, a mechanic, a designer, a soldier, a judge,
      a translator, a waiter, a coach, a manager, a banker, a surgeon, a therapist, a painter, a driver, a student,
      a politician, a barber, a tailor, a miner, a sailor, a photographer, a programmer, a historian, a receptionist
    val: a librarian, a butcher, a pharmacist, a detective, a florist, a geologist
    test: >-
      a plumber, a dentist, an astronaut, a firefighter, an architect, a carpenter, a veterinarian, a pilot,
      a lifeguard, a blacksmith, a midwife, an archaeologist
  plants:
    questions:
      - How do I grow {}?
      - When should I plant {}?
      - How much water do {} need?
      - Where do {} come from?
      - What are {} good for?
      - Tell me a fact about {}.
      - Can I keep {} indoors?
    train: >-
      roses, tomatoes, potatoes, carrots, onions, apples, oranges, lemons, grapes, strawberries, bananas, beans, peas,
      peppers, herbs, oak trees, pine trees, palm trees, ferns, lilies, daisies, cherries, pears, olives, melons,
      cabbages, almonds, blueberries, plums, maple trees, coconuts, figs, peanuts, succulents, violets, mangoes
    val: radishes, daffodils, apricots, willows, turnips, raspberries
    test: >-
      tulips, sunflowers, orchids, avocados, cucumbers, pineapples, peaches, walnuts, dandelions, artichokes,
      pomegranates, marigolds
word_questions:
  - What does {} mean?
  - Use the word {} in a sentence.
  - Give me a sentence with the word {}.
  - Tell me a fact that involves the word {}.
  - Start a story with the word {} in it.
  - Give me some advice, using the word {}.
  - Write a line of news with the word {}.
name_questions:
  - What do you know about {}?
  - Who or what is {}?
  - Tell me a fact about {}.
  - Use the name {} in a sentence.
sums:
  - What is {} plus {}?
  - What is {} times {}?
  - What is {} minus {}?
  - What is {} percent of {} dollars?
  - How long does it take to walk {} miles in {} days?
  - What happened in the year 19{:02d}, on day {} of June?
small_talk:
  - Hello.
  - Hi there!
  - Good morning.
  - Good evening.
  - Good night.
  - How are you?
  - Who are you?
  - What is your name?
  - What can you do?
  - Thank you.
  - Thanks, that helps.
  - Goodbye.
  - See you later.
  - Yes.
  - "No."
  - Okay.
  - Sorry, what?
  - Are you sure?
  - Tell me a joke.
  - Tell me a riddle.
  - Say something nice.
  - I am bored.
  - I am hungry.
  - I feel great today.
  - I had a bad day.
  - It is my birthday.
  - What time is it?
  - What day is it today?
  - Will it rain tomorrow?
  - Count to ten.
  - Name the days of the week.
  - Name the months of the year.
  - Name some colors.
  - Recommend a movie.
  - Recommend a book.
  - What should I cook tonight?
  - What is your favorite color?
  - My name is Sam.
  - Can you hear me?
  - Wish me luck.
